"""Runs `mlx_lm.server` with the BLAS that a worker has, so that `mlxd bench` compares fairly."""

from .blas import load_fast_blas

if __name__ == "__main__":
    load_fast_blas()  # before anything imports MLX
    from mlx_lm.server import main

    main()
