import json
import shutil

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from mlxd.protocol.commands import Load
from mlxd.worker.model import loading
from mlxd.worker.model.drafters.mtp import load_head
from support import tiny
from support.server import Server

EXPERTS, STACKED = "mtp.layers.0.mlp.experts", "mtp.layers.0.mlp.switch_mlp"


def as_published(head):
    """Norms minus one, and the experts' gate and up projections in one tensor."""
    head = {name: w - 1 if w.ndim == 1 else w for name, w in head.items()}
    gate, up, down = (head.pop(f"{STACKED}.{part}_proj.weight") for part in ("gate", "up", "down"))
    return head | {f"{EXPERTS}.gate_up_proj": mx.concatenate([gate, up], 1), f"{EXPERTS}.down_proj": down}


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
        ("model-mtp.safetensors", per_expert),
        ("mtp/model.safetensors", bare),
        ("../elsewhere/model.safetensors", bare),
    ],
)
def test_every_layout_of_the_head_loads_the_same(tiny_model, tmp_path, file, convert):
    folder = shutil.copytree(tiny_model("recurrent-experts"), tmp_path / "model")
    module, _ = load_model(folder)
    assert load_head(module, folder, None) is None
    weights = mx.load(str(tiny_model("recurrent-experts", mtp=True) / "model.safetensors"))
    head = {name: weight for name, weight in weights.items() if name.startswith("mtp.")}
    (folder / file).parent.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / file), convert(head))
    sidecar = tmp_path / "elsewhere" if "elsewhere" in file else None
    loaded = dict(tree_flatten(load_head(module, folder, sidecar).parameters()))
    assert loaded.keys() == bare(head).keys()
    assert all(mx.allclose(loaded[name], weight) for name, weight in bare(head).items())


def test_the_cached_head_equals_one_pass_over_all_pairs(tiny_model):
    model = loading.load(Load(str(tiny_model("recurrent", mtp=True))))
    network, (head,) = model.network, model.drafters
    tokens, trunk = mx.array([[5, 9, 2, 77, 31, 8, 100]]), network.module.model
    hidden = head.module(trunk.embed_tokens(tokens[:, 1:]), trunk(tokens[:, :-1]), "causal", None)
    cache, logits = network.scratch_cache(0), []
    network.read([[5, 9, 2]], cache.stacks[0])
    network.forward(mx.array([[77, 31, 8, 1, 1]]), cache.stacks[0], tentative=True)
    cache.stacks[0].commit([3])
    head.draft([[100]], 1, cache, logits.append)
    assert mx.allclose(logits[0], head.logits(hidden[:, -1:]), atol=1e-4)


def test_a_head_that_predicts_is_accepted_through_the_api(tmp_path):
    folder = tiny.build_reciter(tmp_path / "reciter")
    body = {"model": str(folder), "messages": [{"role": "user", "content": "go"}], "n": 4, "temperature": 0.5}
    with Server(tmp_path, folder) as server:
        replies = [
            json.loads(server.post("/v1/chat/completions", body | {"speculation": on}).text)
            for on in (False, True)
        ]
    plain, drafted = replies
    for choice in drafted["choices"]:
        assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == (
            tiny.THOUGHT,
            tiny.ANSWER,
        )
    assert drafted["choices"] == plain["choices"]
    assert drafted["usage"]["completion_tokens_details"] == plain["usage"]["completion_tokens_details"]
    assert plain["timings"]["draft_n"] == 0
    assert drafted["timings"]["draft_n_accepted"] > 0.8 * drafted["timings"]["draft_n"] > 0
