"""One model on several Macs: the leader schedules and samples, and its followers execute the same plans."""
