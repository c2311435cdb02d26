"""Architectures beside their library's own loop: in an uneven batch, after a hit, and with drafts.

`MLXD_TEST_ARCHITECTURES=all` runs every one that is installed, and a list of names runs those.
"""

import os
import random
from collections import defaultdict

import mlx.core as mx
import pytest

from mlxd.worker.engine.runner.entry_file import entry_bytes
from mlxd.worker.model.kv.batch import BatchCache
from mlxd.worker.model.measure import nbytes
from mlxd.worker.plan.footprint import capacity_for
from support import zoo
from support.drafts import Informed, always_draft, draft_at_depth
from support.worker import Worker, endless, random_tokens, raw

SHARING = ["deepseek_v32", "glm_moe_dsa", "longcat_flash", "minimax_m3_vl", "mistral4"]
OPAQUE = ["deepseek_v41", "longcat_flash_ngram", "recurrent_gemma", *zoo.MLX_VLM]
CHOSEN = os.environ.get("MLXD_TEST_ARCHITECTURES", "").split()


def request(prompt, count):
    return raw(prompt, count, endless(seed=1), top_logprobs=0)


def widest_batch(worker, outcomes):
    """The most rows of unlike length that one pass decodes."""
    most = 0
    while not all(outcome.ended for outcome in outcomes):
        worker.step()
        for cache in worker.engine.executor.runner.caches.values():
            most = max(most, len(set(cache.stacks[0].lengths)))
    return most


@pytest.mark.parametrize("name", zoo.names() if CHOSEN == ["all"] else CHOSEN or SHARING + OPAQUE)
def test_every_path_gives_the_librarys_own_logprobs(tmp_path, name):
    folder, rng = zoo.build(name, tmp_path), random.Random(0)
    library, prompts = zoo.Library(name, folder), [random_tokens(rng, length) for length in (37, 3, 14)]
    with Worker(folder) as worker:
        model = worker.service.model
        always_draft(worker, [Informed(defaultdict(list), 1, rng)], rng)
        worker.scheduler.costs.merge_saving = lambda *shapes: 1.0
        outcomes = [worker.submit(request(prompt, 10)) for prompt in prompts]
        rows = widest_batch(worker, outcomes)
        spoilt = [token ^ (at % 4 == 3) for at, token in enumerate(outcomes[0].tokens)]
        draft_at_depth(worker, Informed(defaultdict(lambda: spoilt), 0, rng), 2)
        again = worker.run(request(prompts[0], 10))
        worker.assert_accounts_balance()
    assert rows == (3 if model.spec.can_batch else 1)
    assert again.usage.cached_tokens
    assert 0 < again.usage.accepted_drafts < again.usage.drafted_tokens
    assert name not in SHARING or not model.warnings
    assert model.network.opaque == (name in OPAQUE)
    if name in OPAQUE:  # LongCat's n-gram embeddings also hide its decoder, and so its final norm
        assert len(model.warnings) == 1 + (name == "longcat_flash_ngram")
    for prompt, outcome in zip([*prompts, prompts[0]], [*outcomes, again], strict=True):
        expected = library.logprobs(prompt, outcome.tokens)[mx.arange(10), mx.array(outcome.tokens)].tolist()
        assert [each.logprob for each in outcome.logprobs] == pytest.approx(expected, abs=library.tolerance)


@pytest.mark.parametrize("name", (CHOSEN and OPAQUE) or ["recurrent_gemma", "inkling2:loop"])
def test_an_opaque_row_and_its_snapshots_take_what_was_counted(tmp_path, name):
    """Its window is wider than any pass at load, and its chunks are wider than its window."""
    windows = dict.fromkeys(("sliding_window", "sliding_window_size", "attention_window_size"), 300)
    with Worker(folder := zoo.build(name, tmp_path, **windows)) as worker:
        footprint, network = worker.footprint, worker.service.model.network
    cache, length, tokens = network.scratch_cache(0), 0, random_tokens(random.Random(0), 600)
    for width in (40, 1, 215, 1, 318, 1, 24):
        logits = network.prefill([tokens[length : length + width]], cache.stacks[0])[0]
        length += width
        (snapshot,) = cache.export(0, [], snapshot=True, move=False)
        assert 0.85 <= entry_bytes(snapshot) / footprint.snapshot_bytes(length) <= 1, length
        assert nbytes(cache.arrays()) <= footprint.row_bytes(capacity_for(length)), length
        cache = BatchCache.restore([network.cache_template], length, capacity_for(length), snapshot=snapshot)
    library = zoo.Library(name, folder)
    assert mx.allclose(logits - mx.logsumexp(logits), library.logprobs(tokens, [0]), atol=library.tolerance)
