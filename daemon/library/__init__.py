"""Finding, downloading and removing models, for the command line and for the daemon's routes alike.

`hub`, `pull`, `pull_drafter` and `remove` import `huggingface_hub`, which would cost the daemon
20 MB for good. The daemon runs them in a child process: see `child.py`.
"""


class LibraryError(Exception):
    """The message is for the user."""


class NotFound(LibraryError):
    """There is no model of that name."""


class Unsuitable(LibraryError):
    """The model can be downloaded, but would not load on this machine."""
