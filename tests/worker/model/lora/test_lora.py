"""Whatever shares its batch, a row gets the tokens that mlx-lm gives with its adapter alone."""

import io
import math
import random

import mlx.core as mx
import pytest
from mlx_lm.tuner.utils import load_adapters
from mlx_lm.utils import load_model

from mlxd.protocol.adapter import Adapter
from mlxd.protocol.commands import DiskCache, Load
from mlxd.protocol.errors import Fault
from mlxd.protocol.events import Usage
from mlxd.protocol.generation import Sent
from mlxd.worker.model import loading
from support import tiny
from support.adapters import listed, peft_tensors, save, train
from support.drafts import Informed, always_draft
from support.worker import Worker, random_tokens, raw

REPLY = 12
QUERIES = ["self_attn.q_proj", "self_attn.v_proj"]


def ask(prompt, adapter, count=REPLY, **settings):
    return raw(prompt, count, adapter=adapter and str(adapter), **settings)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.build("full", tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("kind", "options", "second"),
    [
        ("full", {"bits": 4, "attention_bias": True}, {"kind": "dora"}),
        ("full", {"tie_word_embeddings": True}, {"keys": [*QUERIES, "model.embed_tokens"]}),
        ("sinks", {}, {"keys": ["mlp.experts.up_proj", "lm_head"], "layers": 1}),
        ("recurrent", {"mtp": True}, {"keys": ["linear_attn.in_proj_qkv", "language_model.lm_head"]}),
        ("recurrent-experts", {"bits": 8}, {"layers": 1}),
    ],
)
def test_a_batch_of_two_adapters_and_none_with_drafts_and_cache_hits(kind, options, second, tmp_path):
    rng, folder = random.Random(kind), tiny.build(kind, tmp_path / "model", **options)
    adapters = [train(folder, tmp_path / "a"), None, train(folder, tmp_path / "b", seed=1, rank=8, **second)]
    prompt = random_tokens(rng, 40)
    expected = [tiny.plain_greedy(folder, [prompt], 2 * REPLY, adapter)[0] for adapter in adapters]
    assert len({tuple(tokens[:REPLY]) for tokens in expected}) == 3

    with Worker(folder, adapters=listed(adapters[0], adapters[2])) as worker:
        worker.scheduler.costs.merge_saving = lambda *_: 1
        passes, execute = [], worker.engine.executor.runner.execute
        worker.engine.executor.runner.execute = lambda plan: (passes.extend(plan), execute(plan))[1]
        first = [worker.submit(ask(prompt, adapter, speculate=False)) for adapter in adapters]
        worker.drain()
        assert [outcome.tokens for outcome in first] == [tokens[:REPLY] for tokens in expected]
        assert [outcome.usage.cached_tokens for outcome in first] == [0, 0, 0]
        mixed = [op for op in passes if len({each.adapter for each in getattr(op, "segments", ())}) == 3]
        assert mixed and any(type(op).__name__ == "OverlappedForward" for op in passes)

        replies = {len(first) + row: tokens[REPLY:] for row, tokens in enumerate(expected)}
        drafters = [Informed(replies, 0.3, rng)] * 2 + worker.scheduler.speculator.drafters[3:]
        always_draft(worker, drafters, rng)
        again = [
            worker.submit(ask(prompt + tokens[:REPLY], adapter))
            for adapter, tokens in zip(adapters, expected, strict=True)
        ]
        worker.drain()
        assert [outcome.tokens for outcome in again] == [tokens[REPLY:] for tokens in expected]
        assert all(outcome.usage.cached_tokens >= len(prompt) - 1 for outcome in again)
        usage = Usage.of_choices([outcome.usage for outcome in again])
        assert 0 < usage.accepted_drafts < usage.drafted_tokens
        worker.assert_accounts_balance()


@pytest.mark.parametrize(
    ("kind", "training", "config"),
    [
        ("full", {"keys": [*QUERIES, "model.embed_tokens", "lm_head"]}, {"lora_alpha": 8}),
        ("full", {"kind": "dora"}, {"lora_alpha": 4, "use_rslora": True, "use_dora": True}),
        (
            "recurrent-experts",
            {},
            {"lora_alpha": 1, "alpha_pattern": {"nothing": 3, r"\w*(proj|gate)\w*": 8}},
        ),
    ],
)
def test_pefts_layout_gives_the_same_tokens(kind, training, config, tmp_path):
    folder = tiny.build(kind, tmp_path / "model")
    original = train(folder, tmp_path / "mlx", **training)
    tower = "base_model.model.model.visual.blocks.0.attn.qkv"
    untrained = {f"{tower}.lora_A.weight": mx.ones((4, 8)), f"{tower}.lora_B.weight": mx.zeros((8, 4))}
    peft = save(tmp_path / "peft", {"peft_type": "LORA", "r": 4} | config, peft_tensors(original) | untrained)
    prompt = random_tokens(random.Random(0), 20)
    with Worker(folder, adapters=listed(peft)) as worker:
        assert [worker.run(ask(prompt, peft)).tokens] == tiny.plain_greedy(folder, [prompt], REPLY, original)


def test_rows_keep_their_adapters_when_experts_sort_the_tokens(tiny_model, tmp_path):
    """The second adapter is laid out as PEFT saves it for transformers 5, with one update for gate and up."""
    folder, experts = tiny_model("recurrent-experts", moe_intermediate_size=96), "mlp.switch_mlp"
    keys = [f"{experts}.{name}_proj" for name in ("gate", "up", "down")]
    first, second = train(folder, tmp_path / "a", rank=2), train(folder, tmp_path / "b", keys=keys, layers=1)
    tensors, block = mx.load(str(second / "adapters.safetensors")), "language_model.model.layers.1"
    gate_a, up_a, down_a, gate_b, up_b, down_b = (
        tensors[f"{block}.{key}.lora_{letter}"] for letter in "ab" for key in keys
    )
    zeros, path, fused = mx.zeros_like(up_b), "base_model.model.model.layers.1.mlp.experts", {}
    gate_up_b = mx.concatenate([mx.concatenate(row, 2) for row in ([gate_b, zeros], [zeros, up_b])], 1)
    for name, a, b in [
        (f"{path}.base_layer", mx.concatenate([gate_a, up_a], 1), gate_up_b),
        (path, down_a, down_b),
    ]:
        fused |= {
            f"{name}.lora_A.weight": a.flatten(0, 1),
            f"{name}.lora_B.weight": b.transpose(1, 2, 0).flatten(1),
        }
    peft = save(tmp_path / "peft", {"lora_alpha": 8, "alpha_pattern": {r".*\.gate_up_proj": 16}}, fused)

    model = loading.load(Load(str(folder), adapters=listed(first, peft)))
    tokens = mx.array(random_tokens(random.Random(0), 60)).reshape(3, 20)
    model.adapters.select([2, 0, 1])
    for row, logits, adapter in zip(tokens, model.network.module(tokens), (second, None, first), strict=True):
        module, _ = load_model(folder)
        expected = (load_adapters(module, adapter) if adapter else module)(row[None])[0]
        assert mx.allclose(logits, expected, atol=1e-3)


def test_the_disk_knows_an_adapter_by_its_content(model, tmp_path):
    disk, prompt = DiskCache(str(tmp_path / "cache"), 1 << 30), random_tokens(random.Random(1), 300)
    first = train(model, tmp_path / "first")
    with Worker(model, adapters=listed(first), disk_cache=disk) as worker:
        expected = [worker.run(ask(prompt, adapter)).tokens for adapter in (first, None)]
    moved = first.rename(tmp_path / "moved")
    retrained = train(model, first, seed=1)
    with Worker(model, adapters=listed(retrained, moved), disk_cache=disk) as worker:
        outcomes = [worker.run(ask(prompt, adapter)) for adapter in (retrained, moved, None)]
    assert [outcome.usage.cached_tokens for outcome in outcomes] == [0, 299, 299]
    assert [o.tokens for o in outcomes] == [*tiny.plain_greedy(model, [prompt], REPLY, retrained), *expected]


def test_adapters_are_counted_and_cost_a_plain_pass_nothing(model, tmp_path):
    def graph(worker):
        network, text = worker.service.model.network, io.StringIO()
        mx.export_to_dot(text, network.prefill([[1]], network.scratch_cache(0).stacks[0]))
        return text.getvalue().count("rectangle")

    adapters = [train(model, tmp_path / str(rank), rank=rank) for rank in (2, 16)]
    tensors = [t for each in adapters for t in mx.load(str(each / "adapters.safetensors")).values()]
    with Worker(model) as plain, Worker(model, adapters=listed(*adapters)) as worker:
        added = worker.service.info.weight_bytes - plain.service.info.weight_bytes
        assert added == sum(tensor.nbytes for tensor in tensors)
        assert worker.service.stats().memory_used == plain.service.stats().memory_used + added
        worker.run(ask([1, 2], adapters[0]))
        assert graph(worker) > graph(plain)
        worker.run(ask([1, 2], None))
        assert graph(worker) == graph(plain)


def test_a_misfit_is_refused_with_its_cause_and_harms_no_other(model, tmp_path):
    good = train(model, tmp_path / "good", keys=QUERIES)
    tensors, config = peft_tensors(good), {"lora_alpha": 8}
    a, b = (f"base_model.model.model.layers.0.self_attn.q_proj.lora_{letter}.weight" for letter in "AB")
    cut_short = train(model, tmp_path / "cut")
    (cut_short / "adapters.safetensors").write_bytes((good / "adapters.safetensors").read_bytes()[:-99])
    misfits = {
        "made for another model": train(
            tiny.build("full", tmp_path / "wide", hidden_size=96), tmp_path / "w"
        ),
        "layers.2": train(tiny.build("full", tmp_path / "deep", num_hidden_layers=3), tmp_path / "d"),
        "damaged or incomplete": cut_short,
        "fine_tune_type is 'full'": save(
            tmp_path / "f", {"fine_tune_type": "full"}, {}, "adapters.safetensors"
        ),
    }
    for cause, more, changed in [
        ("not finite", {}, tensors | {b: tensors[b] * math.inf}),
        ("lacks one", {}, {a: tensors[a]}),
        ("no rank in common", {}, tensors | {a: tensors[a][:2]}),
        (
            "replaces base_model.model.lm_head.weight",
            {},
            tensors | {"base_model.model.lm_head.weight": tensors[a]},
        ),
        (
            "RMSNorm",
            {},
            {name.replace("self_attn.q_proj", "input_layernorm"): tensors[name] for name in (a, b)},
        ),
        ("lora_alpha", {"lora_alpha": None}, tensors),
        ("'IA3'", {"peft_type": "IA3"}, tensors),
        ("pissa", {"init_lora_weights": "pissa_niter_4"}, tensors),
        ("alora_invocation_tokens", {"alora_invocation_tokens": [5]}, tensors),
    ]:
        misfits[cause] = save(tmp_path / str(len(misfits)), config | more, changed)

    prompt = [3, 4, 5]
    with Worker(model, adapters=listed(*misfits.values(), good)) as worker:
        for cause, folder in misfits.items():
            failed = worker.run(ask(prompt, folder)).failed
            assert (
                failed.fault is Fault.UNAVAILABLE
                and cause in failed.message
                and str(folder) in failed.message
            )
        for adapter in (good, None):
            assert [worker.run(ask(prompt, adapter)).tokens] == tiny.plain_greedy(
                model, [prompt], REPLY, adapter
            )


def test_a_reply_is_not_resumed_with_other_weights(model, tmp_path):
    folder = train(model, tmp_path / "adapter")
    with Worker(model, adapters=(Adapter(str(folder), "as it was when the reply began"),)) as worker:
        assert "changed" in worker.run(ask([1, 2], folder, resume=(Sent([3]),))).failed.message
        assert len(worker.run(ask([1, 2], folder)).tokens) == REPLY
