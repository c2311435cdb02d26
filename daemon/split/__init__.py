"""What a leader's daemon and its nodes share: their messages, the key, and the checks before a load."""


class SplitError(Exception):
    """The model cannot be split over these Macs. The message names the Mac and the cause."""


class NodeLost(SplitError):
    """A node does not answer, and may again."""
