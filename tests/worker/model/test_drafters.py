"""Every kind of head: what it computes in a batch, how it is found, and what happens when it is unusable."""

import random

import mlx.core as mx
import pytest

from mlxd.protocol.commands import Load
from mlxd.worker.model import loading
from support import drafters
from support.server import Server
from support.worker import random_tokens

CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 4}


def draft_logits(drafter, tokens, cache):
    logits = []
    drafter.draft(tokens, 3, cache, lambda each: logits.append(each) or mx.argmax(each, axis=-1))
    return mx.concatenate(logits, axis=1)


@pytest.mark.parametrize(
    ("kind", "build", "options"),
    [
        ("latent", drafters.mtp, {}),
        ("shared-window", drafters.assistant, {}),
        ("shared-window", drafters.assistant, CLUSTERS | {"bits": 8}),
        ("full", drafters.dflash, {}),
        ("recurrent", drafters.dflash, {"is_causal": False}),
    ],
)
def test_a_row_drafts_the_same_after_sharing_undoing_and_resuming(tiny_model, tmp_path, kind, build, options):
    folder, rng = tiny_model(kind), random.Random(0)
    model = loading.load(Load(str(folder), draft_folder=str(build(folder, tmp_path, **options))))
    network, (drafter,) = model.network, model.drafters
    rows = [random_tokens(rng, length) for length in (30, 7)]
    alone, shared = ([network.scratch_cache(0) for _ in rows] for _ in range(2))
    for row, whole, part in zip(rows, alone, shared, strict=True):
        network.read([row[:-1]], whole.stacks[0])
        network.read([row[:4]], part.stacks[0])
    batch = shared[0]
    batch.regroup([(each, 0) for each in shared], 2, 128, by_layer=False)
    network.read([rows[0][4:-3], rows[1][4:-2]], batch.stacks[0])
    draft_logits(drafter, [[5], [6]], batch)
    network.forward(mx.array([[*rows[0][-3:-1], 1], [rows[1][-2], 2, 3]]), batch.stacks[0], tentative=True)
    batch.stacks[0].commit([2, 1])
    together = draft_logits(drafter, [row[-1:] for row in rows], batch)
    for index, row in enumerate(rows):
        span, snapshot = batch.export(index, [(0, len(row) - 1)], True, False)
        resumed = batch.restore(model.blueprints, len(row) - 1, 128, [span], snapshot)
        expected = draft_logits(drafter, [row[-1:]], alone[index])[0]
        assert mx.allclose(together[index], expected, atol=1e-3)
        assert mx.allclose(draft_logits(drafter, [row[-1:]], resumed)[0], expected, atol=1e-3)


def test_heads_that_predict_are_accepted_through_the_api(tmp_path):
    folder = drafters.reciter("recurrent", tmp_path / "reciter", mtp=True)
    body = {"model": str(folder), "messages": [{"role": "user", "content": "go"}], "n": 4, "temperature": 0.5}
    with Server(tmp_path, folder) as server:
        timings = server.post("/v1/chat/completions", body).json()["timings"]
    assert timings["draft_n_accepted"] > 0.8 * timings["draft_n"] > 0
