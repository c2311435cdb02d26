"""Finding, downloading and removing models, for the command line and for the daemon's routes alike.

Only `hub.py` imports the Hub's library, which would cost the daemon 20 MB for good. `child.py` runs it in a
process of its own.
"""


class LibraryError(Exception):
    """The message is for the user."""


class NotFound(LibraryError):
    """There is no model of that name."""


class Unsuitable(LibraryError):
    """The model can be downloaded, but would not load on this machine."""
