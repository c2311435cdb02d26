import shutil

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from mlxd.protocol.commands import Load
from mlxd.worker.model import loading
from support import drafters

EXPERTS, STACKED = "mtp.layers.0.mlp.experts", "mtp.layers.0.mlp.switch_mlp"
# About what Qwen3.6-35B-A3B's average.
NORMS = {"pre_fc_norm_embedding": 0.27, "pre_fc_norm_hidden": 0.49, "q_norm": 1.75, "k_norm": 1.75}
NORMS |= {"post_attention_layernorm": 1.87, "norm": 2.9}


def head_weights(settings):
    (head,) = loading.load(settings).drafters
    return dict(tree_flatten(head.module.parameters()))


def as_published(head):
    """Norms minus one, and the experts' gate and up projections in one tensor."""
    head = {name: w - 1 if w.ndim == 1 else w for name, w in head.items()}
    gate, up, down = (head.pop(f"{STACKED}.{part}_proj.weight") for part in ("gate", "up", "down"))
    return head | {f"{EXPERTS}.gate_up_proj": mx.concatenate([gate, up], 1), f"{EXPERTS}.down_proj": down}


def half_converted(head):
    """Only the decoder layer's norms are minus one."""
    return {name: w - 1 if w.ndim == 1 and "layers" in name else w for name, w in head.items()}


def shifted_only_where_small(head):
    """As early oQ conversions are."""
    return {name: w - 1 if w.ndim == 1 and (w - 1).mean() >= 0.5 else w for name, w in head.items()}


def per_expert(head):
    stacked = {name: head[name] for name in head if name.startswith(STACKED)}
    split = {
        name.replace(STACKED, f"{EXPERTS}.{e}"): w[e] for name, w in stacked.items() for e in range(len(w))
    }
    return {name: w for name, w in head.items() if name not in stacked} | split


def bare(head):
    return {name.removeprefix("mtp."): weight for name, weight in head.items()}


@pytest.mark.parametrize(
    ("file", "convert"),
    [
        ("mtp.safetensors", as_published),
        ("optiq/mtp.safetensors", half_converted),
        ("model-mtp.safetensors", per_expert),
        ("mtp/model.safetensors", bare),
        ("mtp/weights.safetensors", shifted_only_where_small),
        ("../elsewhere/model.safetensors", bare),
    ],
)
def test_every_layout_of_the_head_loads_the_same(tiny_model, tmp_path, file, convert):
    folder = shutil.copytree(tiny_model("recurrent-experts"), tmp_path / "model")
    weights = mx.load(str(tiny_model("recurrent-experts", mtp=True) / "model.safetensors"))
    head = {
        name: w * NORMS.get(name.split(".")[-2], 1) for name, w in weights.items() if name.startswith("mtp.")
    }
    (folder / file).parent.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / file), convert(head))
    sidecar = str(tmp_path / "elsewhere") if "elsewhere" in file else None
    loaded = head_weights(Load(str(folder), mtp_path=sidecar))
    assert loaded.keys() == bare(head).keys()
    assert all(mx.allclose(loaded[name], weight) for name, weight in bare(head).items())


def test_a_second_copy_of_the_head_is_not_mixed_with_the_first(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("recurrent-experts", mtp=True, bits=8), tmp_path / "model")
    weights = mx.load(str(tiny_model("recurrent-experts", mtp=True) / "model.safetensors"))
    mx.save_safetensors(str(folder / "mtp.safetensors"), {n: w for n, w in weights.items() if "mtp." in n})
    expected = mx.quantize(weights["mtp.fc.weight"], 64, 8)[0]
    assert mx.array_equal(head_weights(Load(str(folder)))["fc.weight"], expected)


def test_glms_head_loads_from_the_layer_after_the_models_last(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("latent"), tmp_path / "model")
    split = drafters.mtp(folder, tmp_path / "split")
    expected, head = head_weights(Load(str(folder), draft_folder=str(split))), {}
    for name, weight in mx.load(str(split / "model.safetensors")).items():
        name = name.removeprefix("model.").removeprefix("mtp_block.").replace("head_norm", "head.norm")
        if "switch_mlp" in name:
            head |= {name.replace("switch_mlp", f"experts.{e}"): each for e, each in enumerate(weight)}
        else:
            head[name] = weight
    keys, values = head.pop("self_attn.embed_q.weight"), head.pop("self_attn.unembed_out.weight")
    head["self_attn.kv_b_proj.weight"] = mx.concatenate([keys.swapaxes(1, 2), values], axis=1).flatten(0, 1)
    head |= dict.fromkeys(("embed_tokens.weight", "shared_head.head.weight"), mx.zeros((320, 64)))
    mx.save_safetensors(
        str(folder / "model-mtp.safetensors"), {f"model.layers.2.{n}": w for n, w in head.items()}
    )
    loaded = head_weights(Load(str(folder)))
    assert loaded.keys() == expected.keys()
    assert all(mx.array_equal(loaded[name], weight) for name, weight in expected.items())


def test_the_cached_head_equals_one_pass_over_all_pairs(tiny_model):
    model = loading.load(Load(str(tiny_model("recurrent", mtp=True))))
    network, (head,) = model.network, model.drafters
    tokens, trunk = mx.array([[5, 9, 2, 77, 31, 8, 100]]), network.module.model
    hidden = head.module(trunk.embed_tokens(tokens[:, 1:]), trunk(tokens[:, :-1]), "causal", [None])
    cache, logits = network.scratch_cache(0), []
    network.prefill([[5, 9, 2]], cache.stacks[0])
    network.forward(mx.array([[77, 31, 8, 1, 1]]), cache.stacks[0], tentative=True)
    cache.stacks[0].commit([3])
    head.draft([[100]], 1, cache, logits.append)
    assert mx.allclose(logits[0], head.logits(hidden[:, -1:]), atol=1e-4)
