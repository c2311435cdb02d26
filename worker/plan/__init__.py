"""What the scheduler and the runner say to each other. It is all plain data, and imports no MLX."""
