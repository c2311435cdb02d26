"""The disk cache, which workers write and the command line reads: one subfolder per set of weights."""

FORMAT_VERSION = 1
ENTRY_SUFFIX = ".kv"
LABEL_FILE = "model.txt"  # holds the path of the weights


def keep_free(disk_bytes: int) -> int:
    """The cache stops growing once the disk has no more than this free."""
    return min(disk_bytes // 10, 10 * 10**9)
