"""The real scheduler, driven by a simulated runner and clock. It needs no model, no MLX and no Mac."""
