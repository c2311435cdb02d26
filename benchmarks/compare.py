"""mlxd beside mlx_lm.server: `.venv/bin/python benchmarks/compare.py MODEL`."""

import ctypes.util
import os
import sys

from mlxd.daemon.cli.bench import benchmark
from mlxd.daemon.cli.bench.contest import Contender, Plan
from mlxd.worker.blas import load_fast_blas


@benchmark("compare.py", rounds=3)
def compare(plan: Plan) -> list[Contender]:
    """Time mlxd and mlx_lm.server on the same MODEL, one at a time, each with its default settings.

    MODEL is a folder or a Hugging Face name. On Linux, give a float32 folder (`mlx_lm.convert --dtype
    float32`): mlxd widens 16-bit weights for OpenBLAS and mlx_lm.server does not, which would flatter mlxd.
    """
    same_blas = {}
    if load_fast_blas():
        library = ctypes.util.find_library("openblas")
        same_blas = {"LD_PRELOAD": str(library), "OPENBLAS_NUM_THREADS": os.environ["OPENBLAS_NUM_THREADS"]}
    command = [sys.executable, "-m", "mlx_lm", "server", "--model", str(plan.folder), *plan.draft_arguments]
    return [
        plan.mlxd(speculation=True),
        Contender("mlx_lm.server", command, same_blas, enforces_schemas=False),
    ]


if __name__ == "__main__":
    compare()
