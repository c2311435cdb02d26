"""A request while the pool has it: queued, sent to a worker, streamed, and resumed after a crash."""
