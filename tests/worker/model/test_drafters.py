"""Every kind of head: what it computes in a batch, how it is found, and what happens when it is unusable."""

import io
import json
import random
import re
import shutil
import subprocess
from functools import partial

import mlx.core as mx
import pytest

from mlxd.protocol.commands import Load
from mlxd.worker.model import loading
from mlxd.worker.model.drafters import head
from mlxd.worker.model.measure import nbytes
from mlxd.worker.plan.budget import budget_for
from support import drafters, tiny
from support.server import MLXD, Server, wait_until
from support.worker import Worker, join, random_tokens, raw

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
        ("full", drafters.dflash2, {"bits": 8}),
        ("recurrent", drafters.dflash2, {}),
    ],
)
def test_a_row_drafts_the_same_after_sharing_undoing_and_resuming(tiny_model, tmp_path, kind, build, options):
    folder, rng = tiny_model(kind), random.Random(0)
    model = loading.load(Load(str(folder), draft_folder=str(build(folder, tmp_path, **options))))
    network, (drafter,) = model.network, model.drafters
    rows = [random_tokens(rng, length) for length in (30, 7)]
    alone, shared = ([network.scratch_cache(0) for _ in rows] for _ in range(2))
    for row, whole, part in zip(rows, alone, shared, strict=True):
        network.prefill([row[:-1]], whole.stacks[0])
        network.prefill([row[:4]], part.stacks[0])
    batch = shared[0]
    join(shared)
    network.prefill([rows[0][4:-3], rows[1][4:-2]], batch.stacks[0])
    draft_logits(drafter, [[5], [6]], batch)
    network.forward(mx.array([[*rows[0][-3:-1], 1], [rows[1][-2], 2, 3]]), batch.stacks[0], tentative=True)
    batch.stacks[0].commit([2, 1])
    together = draft_logits(drafter, [row[-1:] for row in rows], batch)
    for index, row in enumerate(rows):
        span, snapshot = batch.export(index, [(0, len(row) - 1)], True, False)
        resumed = batch.restore(model.cache_templates, len(row) - 1, 128, [span], snapshot)
        expected = draft_logits(drafter, [row[-1:]], alone[index])[0]
        assert mx.allclose(together[index], expected, atol=1e-3)
        assert mx.allclose(draft_logits(drafter, [row[-1:]], resumed)[0], expected, atol=1e-3)


def test_heads_leave_a_model_of_full_attention_free_to_resume_anywhere(tiny_model, tmp_path):
    folder, prompt = tiny_model("latent"), random_tokens(random.Random(1), 60)
    found = tuple(str(build(folder, tmp_path / build.__name__)) for build in (drafters.mtp, drafters.dflash))
    with Worker(folder, found_drafters=found) as worker:
        assert [drafter.name for drafter in worker.scheduler.speculator.drafters[-2:]] == ["mtp", "dflash"]
        worker.run(raw(prompt, 2))
        branch = worker.run(raw([*prompt[:37], 300, 301], 4))
    assert branch.usage.cached_tokens == 37
    assert [branch.tokens] == tiny.plain_greedy(folder, [[*prompt[:37], 300, 301]], 4)


def test_a_chunk_with_an_assistant_still_skips_the_layers_that_share_keys(tiny_model, tmp_path, monkeypatch):
    folder = tiny_model("shared-window")
    model = loading.load(Load(str(folder), draft_folder=str(drafters.assistant(folder, tmp_path))))
    cache, graph = model.network.scratch_cache(0), io.StringIO()
    launch = mx.async_eval
    monkeypatch.setattr(mx, "async_eval", lambda arrays: (mx.export_to_dot(graph, arrays), launch(arrays)))
    model.network.prefill([[1, 2, 3]], cache.stacks[0])
    model.drafters[0].skip(cache)
    mx.export_to_dot(graph, cache.arrays())
    assert graph.getvalue().count("Softmax") == 1  # the second layer's keys need only the first's attention


def test_gpt_oss_dflash_uses_its_attention_biases(tiny_model, tmp_path):
    folder, logits = tiny_model("sinks"), []
    edit_config(attention_bias=True)(drafters.dflash(folder, tmp_path))
    weights = mx.load(str(tmp_path / "model.safetensors"))
    mx.eval(weights)
    for bias in (0.0, 1.0):
        for name in (f"layers.{layer}.self_attn.{part}_proj" for layer in range(2) for part in "qkvo"):
            weights[f"{name}.bias"] = mx.full(len(weights[f"{name}.weight"]), bias)
        mx.save_safetensors(str(tmp_path / "model.safetensors"), weights)
        model = loading.load(Load(str(folder), draft_folder=str(tmp_path)))
        logits.append(draft_logits(model.drafters[0], [[5]], model.network.scratch_cache(0)).tolist())
    assert logits[0] != logits[1]


def edit_config(**changes):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (edit_config(num_target_layers=9), "num_hidden_layers is 9"),
        (edit_config(head_dim=16), "shape"),
        (edit_config(dflash_config={"mask_token_id": 1, "target_layer_ids": [0, 7]}), "layer 7"),
        (edit_config(dflash_config={}), "lacks 'target_layer_ids'"),
        (edit_config(architectures=["DFlash2DraftModel"]), "lacks 'selector_rank'"),
        (edit_config(architectures=["DSparkDraftModel"]), "cannot run"),
        (edit_config(architectures=["DFlashLagunaForCausalLM"]), "cannot run"),
        (edit_config(model_type="gemma4_assistant"), "does not work with the architecture llama"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "safetensors"),
        (shutil.rmtree, "no config.json"),
    ],
)
def test_an_unusable_drafter_is_a_warning_if_found_and_an_error_if_named(tiny_model, tmp_path, damage, cause):
    folder = tiny_model("full")
    damage(drafter := drafters.dflash(folder, tmp_path / "drafter"))
    model = loading.load(Load(str(folder), found_drafters=(str(drafter),)))
    assert (model.drafters, model.network.observers, model.spec.drafters) == ([], (), ())
    (warning,) = model.warnings
    assert str(drafter) in warning and cause in warning
    with pytest.raises(ValueError, match=cause):
        loading.load(Load(str(folder), draft_folder=str(drafter)))


def test_the_next_drafter_of_a_kind_is_used_only_if_the_first_does_not_load(tiny_model, tmp_path):
    folder = tiny_model("full")
    broken, sound, unneeded = (drafters.dflash(folder, tmp_path / name) for name in "abc")
    for each in (broken, unneeded):
        (each / "model.safetensors").write_bytes(b"cut short")
    model = loading.load(Load(str(folder), found_drafters=(str(broken), str(sound), str(unneeded))))
    (warning,) = model.warnings
    assert len(model.drafters) == 1 and str(broken) in warning
    assert model.identity == loading.load(Load(str(folder), found_drafters=(str(sound),))).identity


def test_a_found_drafter_never_takes_the_models_context(tiny_model, tmp_path):
    folder = tiny_model("full")
    found = (str(drafters.dflash(folder, tmp_path)),)
    needed = budget_for(loading.load(Load(str(folder), found_drafters=found)).spec.footprint, 32768)
    tight, roomy = (
        loading.load(Load(str(folder), memory_budget=int(share * needed), found_drafters=found))
        for share in (0.9, 1.1)
    )
    assert not tight.drafters and "cut the context" in tight.warnings[0]
    assert roomy.drafters and not roomy.warnings


def test_a_found_drafter_takes_no_more_than_a_quarter_of_a_long_context(tiny_model, tmp_path):
    folder = tiny_model("full", max_position_embeddings=100_000)
    settings = partial(Load, str(folder), found_drafters=(str(drafters.dflash(folder, tmp_path)),))
    footprint = loading.load(settings()).spec.footprint
    tight, roomy = (loading.load(settings(memory_budget=budget_for(footprint, n))) for n in (40_000, 76_000))
    assert not tight.drafters and "cut the context" in tight.warnings[0]
    assert roomy.drafters and not roomy.warnings


@pytest.mark.parametrize(
    ("kind", "build"),
    [("recurrent-experts", drafters.mtp), ("shared-window", drafters.assistant), ("full", drafters.dflash)],
)
def test_a_whole_head_is_quantized_as_its_model_is(tiny_model, tmp_path, monkeypatch, kind, build):
    def size_and_logits():
        model = loading.load(Load(str(tiny_model(kind, bits=8)), draft_folder=str(tmp_path)))
        cache, (drafter,) = model.network.scratch_cache(0), model.drafters
        model.network.prefill([[1, 2, 3]], cache.stacks[0])
        return nbytes(drafter.module.parameters()), draft_logits(drafter, [[5]], cache)[0, 0]

    build(tiny_model(kind), tmp_path)
    size, logits = size_and_logits()
    monkeypatch.setattr(head, "_bits", lambda module: set())
    whole_size, expected = size_and_logits()
    assert size < 0.6 * whole_size
    assert mx.linalg.norm(logits - expected) < 0.05 * mx.linalg.norm(expected)


def test_heads_that_predict_are_found_and_accepted_through_the_api(tmp_path):
    models = tmp_path / "models"
    drafters.reciting_mtp(drafters.reciter("latent", models / "GLM-4bit"), models / "GLM-MTP-8bit")
    gemma = drafters.reciter("shared-window", models / "gemma-it-bf16")
    drafters.reciting_assistant(gemma, models / "Gemma-IT-assistant")
    llama = drafters.reciter("full", models / "llama", num_hidden_layers=4)
    drafters.reciting_dflash(llama, models / "llama-DFlash-b16")
    drafters.reciting_dflash2(shutil.copytree(llama, models / "next"), models / "next-DFlash2")
    drafters.dflash(llama, models / "next-DFlash")  # smaller, but of the older kind
    (drafters.dflash(gemma, models / "gemma-it-DFlash") / "model.safetensors").write_bytes(b"cut short")
    (models / "llama-MTP").mkdir()
    (models / "llama-MTP" / "config.json").write_text('{"model_ty')
    kinds = {"GLM-4bit": "mtp", "gemma-it-bf16": "assistant", "llama": "dflash", "next": "dflash"}

    def drafts_after_a_reply(name):
        body = {"model": name, "messages": [{"role": "user", "content": "go"}], "n": 2, "temperature": 0.5}
        for choice in server.post("/v1/chat/completions", body).json()["choices"]:
            assert choice["message"]["reasoning_content"] == drafters.THOUGHT
            assert choice["message"]["content"] == drafters.ANSWER
        (card,) = (each for each in server.get("/admin/status").json()["models"] if each["name"] == name)
        drafted, accepted = card["stats"]["drafts"][kinds[name]]
        return (drafted, accepted) if drafted >= 20 else None

    with Server(tmp_path, config=f"model_folders = [{json.dumps(str(models))}]") as server:
        for name in kinds:
            # How soon drafts are tried depends on timings.
            drafted, accepted = wait_until(partial(drafts_after_a_reply, name), 300)
            print(name, accepted, drafted)
            assert accepted > 0.8 * drafted
        assert set(server.get("/admin/status").json()["unusable"]) <= {"llama-MTP"}
        ps = subprocess.run([*MLXD, "ps"], env=server.env, capture_output=True, text=True, check=True)
    for name, kind in kinds.items():
        assert re.search(rf"^{name} .* {kind} (100|[89]\d)%", ps.stdout, re.MULTILINE)
    assert ps.stderr.count("is not used") == 2 and "gemma-it-DFlash" in ps.stderr and "llama-MTP" in ps.stderr
