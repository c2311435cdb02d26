"""Carries out plans with MLX. It holds the model, the caches and the disk, and decides nothing."""
