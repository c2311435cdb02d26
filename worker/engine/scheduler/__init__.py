"""Every decision of the engine. It imports no MLX, and is given its clock and its memory readings."""
