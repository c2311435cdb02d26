"""The models and workloads of `benchmarks/race.py`."""
