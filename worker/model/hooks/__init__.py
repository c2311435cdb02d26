"""The only code that knows mlx-lm's internals, and the only way in which a model is altered."""
