"""macOS's Local Network permission (Apple's TN3179), which a launchd agent needs to reach another Mac."""

from .. import mac


def with_permission_hint(failure: str) -> str:
    """For a connection that failed. No call tells whether macOS denied it: that looks like a dead link."""
    if not mac.ON_MAC:
        return failure
    return (
        f"{failure}. If the Macs can ping each other, macOS is denying mlxd the Local Network permission. "
        "On each Mac, use `mlxd service install --system`, or allow Python in System Settings > Privacy & "
        "Security > Local Network"
    )
