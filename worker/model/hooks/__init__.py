"""The only code that imports mlx-lm, mlx-audio or mlx-vlm, and the only place where a model is altered.

A hook finds its place with `parts.py`, and changes it with `replace.py`. `guard.py` says what happens where
a hook does not fit. Hooks apply in this order:

1. As the model is built: `attention.py`, `loader.py`, and `text_model.py` or `vlm.py`.
2. Once, to the loaded model, in the order of `apply.py`: fixes, splits, experts, attention, mixers.
3. While the load-time checks run: `miniature.py`.
4. Until the next choice of adapters: the layers of `../adapters/`.
5. For one pass: `images.py`, and then `taps.py`.
"""
