"""What every worker process has: its loop, its link to the daemon, and its background threads."""
