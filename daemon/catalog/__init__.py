"""The models on offer: what is on disk, under which names, and what each one's worker loads."""
