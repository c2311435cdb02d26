"""The only code that imports mlx-lm, mlx-audio or mlx-vlm, and the only place where a model is altered.

A hook finds its place with `parts.py`, and changes it with `replace.py`. `guard.py` says what happens where
a hook does not fit. `docs/architecture/models.md` lists the hooks in their order.
"""
