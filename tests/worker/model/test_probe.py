"""The load-time checks see faults far into a context and in 16 bits, and blame no sound model."""

import random
from collections import defaultdict

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from mlxd.protocol.commands import Load
from mlxd.worker.model import loading
from mlxd.worker.model.hooks.miniature import miniature
from mlxd.worker.model.hooks.parts import is_norm
from mlxd.worker.model.measure import nbytes
from support import tiny
from support.drafts import Informed, always_draft
from support.worker import Worker, random_tokens, raw

SPARSE = {"model_type": "deepseek_v32", "index_topk": 2048, "index_n_heads": 32, "index_head_dim": 32}


def in_16_bits(kind, folder, **options):
    """Quantized, as on a CPU other weights are widened at load."""
    file = str(tiny.build(kind, folder, bits=4, **options) / "model.safetensors")
    weights = mx.load(file)
    halves = {name: each.astype(mx.bfloat16) for name, each in weights.items() if each.dtype == mx.float32}
    mx.eval(weights := weights | halves)
    mx.save_safetensors(file, weights)
    return Load(str(folder))


def test_plamo3_gives_the_logits_of_one_pass_in_a_batch_after_a_hit_and_with_drafts(tiny_model):
    folder, rng = tiny_model("full", **tiny.PLAMO3), random.Random(0)
    prompts, module = [random_tokens(rng, length) for length in (30, 7)], load_model(folder)[0]
    expected = [list(prompt) for prompt in prompts]
    for tokens in expected:
        for _ in range(22):
            tokens.append(mx.argmax(module(mx.array([tokens]))[0, -1, : tiny.FIRST_MARKER]).item())
    with Worker(folder) as worker:
        assert worker.service.model.spec.can_batch
        outcomes = [worker.submit(raw(prompt, 12)) for prompt in prompts]
        worker.drain()
        for prompt, outcome, tokens in zip(prompts, outcomes, expected, strict=True):
            assert prompt + outcome.tokens == tokens[:-10]
        always_draft(worker, [Informed(defaultdict(lambda: expected[0][43:]), 0.3, rng)], rng)
        again = worker.run(raw(expected[0][:43], 9))
    assert again.usage.cached_tokens and again.usage.drafted_tokens
    assert again.tokens == expected[0][43:]


@pytest.mark.parametrize(
    ("kind", "options", "file", "old", "new", "logged"),
    [
        # A mask that is wider than the cache, as in PLaMo 3.
        (
            "window",
            {"sliding_window": 4096},
            "gemma3_text",
            "window_size=self.window_size",
            "window_size=self.window_size + 1",
            "its mask spans 4097 tokens",
        ),
        # A mask for the window that is made from the full attention's cache, and differs only past the edge.
        (
            "sinks",
            {"sliding_window": 512},
            "gpt_oss",
            "cache[self.swa_idx], window_size=self.window_size",
            "cache[self.ga_idx]",
            "this model runs without",
        ),
        # An indexer that may choose padding, once it has more keys than its budget.
        (
            "latent",
            SPARSE,
            "deepseek_v32",
            'mx.where(mask, scores, -float("inf"))',
            "scores",
            "results change in a batch",
        ),
        # Positions that are a little wrong in a batch.
        (
            "full",
            {},
            "llama",
            "keys = self.rope(keys, offset=cache.offset)",
            "keys = self.rope(keys, offset=cache.offset) * (1 + 0.05 * (B > 1))",
            "results change in a batch",
        ),
    ],
    ids=["wide mask", "window's edge", "sparse budget", "small fault"],
)
def test_a_fault_is_found_in_16_bits_and_logged_at_every_load(
    tmp_path, edit_mlx_lm, caplog, kind, options, file, old, new, logged
):
    folder = in_16_bits(kind, tmp_path / "model", **options).folder
    edit_mlx_lm(old, new, file)
    for _ in range(2):
        caplog.clear()
        assert not loading.load(Load(folder, checks_folder=str(tmp_path / "checks"))).spec.can_batch
        assert logged in caplog.text


def test_rounding_does_not_hide_that_recurrent_gemma_treats_its_first_token_apart(tmp_path, caplog):
    assert loading.load(in_16_bits("opaque", tmp_path)).network.opaque
    assert "without shared passes, and drafts from a network" in caplog.text


@pytest.mark.parametrize("kind", ["shared-window", "sinks", "recurrent-experts", "latent"])
def test_a_sound_model_in_16_bits_loses_nothing_and_keeps_its_window(tmp_path, caplog, kind):
    network = loading.load(in_16_bits(kind, tmp_path, sliding_window=1024)).network
    assert network.abilities.can_group == (kind != "latent")  # latent attention reads its own keys
    assert all(network.abilities._replace(can_group=True)) and not caplog.text
    windows = {getattr(layer, "window", None) for layer in network.cache_template}
    assert windows == ({None, 1024} if kind in ("shared-window", "sinks") else {None})


def test_the_miniature_makes_no_float32_copy_of_a_weight(tmp_path):
    sizes = {"intermediate_size": 512, "hidden_size": 256, "num_local_experts": 16}
    parts = loading.load(Load(str(tiny.build("sinks", tmp_path, **sizes)))).network.parts
    parts.module.set_dtype(mx.bfloat16)
    mx.eval(parts.module.parameters())
    mx.reset_peak_memory()
    resident = mx.get_active_memory()
    with miniature(parts):
        mx.eval(logits := parts.module(mx.array([[1, 2, 3]])))
    assert logits.dtype == mx.float32
    assert mx.get_peak_memory() - resident < nbytes(parts.module.parameters()) / 20


def test_trained_norms_do_not_reach_the_miniature_where_they_would_amplify_rounding(tiny_model):
    parts, logits = loading.load(Load(str(tiny_model("window")))).network.parts, []
    for scale in (1, 10):
        for norm in filter(is_norm, parts.module.modules()):
            norm.weight = scale * mx.ones_like(norm.weight)
        with miniature(parts):
            logits.append(parts.module(mx.array([[1, 2, 3]])))
    assert mx.array_equal(*logits)
