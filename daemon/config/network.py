"""Which addresses reach only this machine."""

from ipaddress import IPv4Address, IPv6Address, ip_address

from .file import ConfigError
from .schema import Config


def as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return address.is_loopback if address else host == "localhost" or host.endswith(".localhost")


def check_exposure(config: Config) -> None:
    if not (is_loopback(config.host) or config.api_keys or config.allow_no_key):
        raise ConfigError(
            f"host: other machines can reach {config.host}, so it needs an API key. "
            "Set api_keys, or allow_no_key = true to serve anyone on the network."
        )
