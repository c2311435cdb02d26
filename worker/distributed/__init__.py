"""One model on several Macs: the leader schedules and samples, and the other ranks execute the same plans."""
