"""One process for one model."""
