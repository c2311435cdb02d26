"""Loading a checkpoint and learning what its caches and passes cost."""
