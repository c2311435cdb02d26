"""Freed buffers that MLX keeps for reuse."""

import mlx.core as mx

from mlxd.worker.model import device
from support.worker import Worker, raw


def cache_limit():
    mx.set_cache_limit(limit := mx.set_cache_limit(0))
    return limit


def test_on_metal_only_a_chunk_may_keep_spare_buffers_up_to_the_budget(tiny_model, monkeypatch):
    with Worker(tiny_model("full"), speculation=False) as worker:
        network, usual, limits = worker.service.model.network, cache_limit(), []
        run = network.run
        monkeypatch.setattr(network, "run", lambda *inputs: limits.append(cache_limit()) or run(*inputs))
        monkeypatch.setattr(device, "ON_METAL", True)
        worker.run(raw([1] * 30, 3))
        assert limits == [worker.ledger.budget + worker.others, usual, usual]
        assert cache_limit() == usual < worker.ledger.budget
