"""The disk cache, which workers write and the command line reads: one subfolder per set of weights."""

ENTRY_SUFFIX = ".kv"
LABEL_FILE = "model.txt"  # holds the path of the weights
KEEP_FREE = 0.1  # of the disk
