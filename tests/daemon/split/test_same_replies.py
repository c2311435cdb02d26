"""A split model gives the replies of one process. MLXD_TEST_SPLITS=all runs every kind, split and size."""

import itertools
import json
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mlxd.protocol.commands import Load
from mlxd.protocol.split import Part, Peer
from mlxd.worker.distributed.combining import combine_footprints, scale_of
from mlxd.worker.plan.budget import budget_for
from mlxd.worker.plan.footprint import capacity_for
from support import vision
from support.nodes import CHECKPOINTS, Node, config, table
from support.pacing import PACED, drafts_are_free
from support.server import Server, wait_until

# Ranks spin while they wait for each other, so on few cores each case takes a while.
EVERY_CASE = list(itertools.product(CHECKPOINTS, ("pipeline", "tensor"), (2, 3)))
CASES = EVERY_CASE if os.environ.get("MLXD_TEST_SPLITS") == "all" else [("recurrent", "pipeline", 2)]
AMPLE = "2GB"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"enum": ["left", "right"]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def prompt(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def complete(server, model, **fields):
    route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    response = server.post(route, {"model": model, "seed": 7, "max_tokens": 10} | fields)
    assert response.status == 200, response.text
    return response.json()


def said(answer):
    def without_ids(choice):
        for call in choice.get("message", {}).get("tool_calls") or ():
            del call["id"]
        return choice

    return [*map(without_ids, answer["choices"]), answer["usage"]["completion_tokens"]]


def together(server, model, requests):
    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(lambda fields: said(complete(server, model, **fields)), requests))


def metric(server, name):
    line = next(line for line in server.get("/metrics").text.splitlines() if line.startswith(name))
    return float(line.rpartition(" ")[2])


def cpu_seconds_in_a_second(processes):
    def total():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = total()
    time.sleep(1)
    return total() - before


def budgets_that_preempt(folder, cards, request):
    """Just too little for the request's rows at their full length, on the leader and on the last node."""
    from mlxd.worker.model import loading

    layers = tuple(card["layers"][1] - card["layers"][0] + 1 for card in cards)
    peers = (Peer("", "127.0.0.1"),) * len(cards)
    parts = [Part(card["split"], card["rank"], peers, layers, b"") for card in cards]
    loads = [Load(str(folder), speculation=not part.rank, part=part) for part in parts]
    footprints = [loading.load(load).spec.footprint for load in loads]
    combined, rows, length = combine_footprints(footprints), request["n"], len(request["prompt"])
    grown = capacity_for(length + request["max_tokens"] - 2)
    assert grown > capacity_for(length)
    room = rows * combined.row_bytes(grown) + combined.pass_bytes(rows, 1, length) - 1
    assert combined.weight_bytes + room >= budget_for(combined, grown // 2), (
        "one row alone would be cut short"
    )
    scale = scale_of(footprints[-1], footprints[0])
    return combined.weight_bytes + room, footprints[-1].weight_bytes + int(room * scale)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "split", "ranks"), CASES)
def test_a_split_gives_the_replies_of_one_process(tmp_path, kind, split, ranks):
    from support import tiny

    shape = CHECKPOINTS[kind][1] | {"max_position_embeddings": 640}
    folder = tiny.build(CHECKPOINTS[kind][0], tmp_path / "model", **shape)
    on_node, chat = table("split", folder), [{"role": "user", "content": "Hi"}]
    endless = {"logit_bias": dict.fromkeys(range(311, CHECKPOINTS[kind][1].get("vocab_size", 320)), -100)}
    mixed = [
        endless | {"prompt": prompt(1, 40), "temperature": 0},
        endless | {"prompt": prompt(2, 9), "temperature": 1, "top_p": 0.9, "n": 2},
        {"prompt": prompt(3, 30), "structured_outputs": {"json": SCHEMA}},
        {"messages": chat, "thinking_budget": 4},
        {
            "messages": chat,
            "tools": [TOOL],
            "tool_choice": "required",
            "enable_thinking": False,
        },
    ]
    # Its rows fit when they start, and then outgrow their first buffers.
    growing = endless | {"prompt": prompt(10, 98), "max_tokens": 10, "n": 16}
    long = endless | {"prompt": prompt(20, 120), "temperature": 0, "max_tokens": 4}
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(Node(tmp_path / f"node{rank}", config(on_node, memory_budget=AMPLE)))
            for rank in range(1, ranks)
        ]
        tables = table("alone", folder, speculation=False, disk_cache=False, memory_share="100MB")
        tables += table("split", folder, nodes=[node.address for node in nodes], split=split)
        settings = config(tables, memory_budget=AMPLE)
        server = stack.enter_context(Server(tmp_path / "leader", config=settings, env=PACED))

        assert together(server, "split", mixed) == together(server, "alone", mixed)
        parts = wait_until(lambda: (own := server.card("split")["parts"])[-1]["memory_used"] and own)
        assert [part["node"] for part in parts] == [None, *(node.address for node in nodes)]
        assert max(part["weight_bytes"] for part in parts) < server.card("alone")["info"]["weight_bytes"]
        assert ("mtp" in server.card("split")["info"]["drafters"]) == (kind == "recurrent")

        # Every rank times its forms of attention, and the replies below come after that.
        wait_until(lambda: (timed := server.card("split")["stats"]["attention"]) and all(timed.values()))

        # Rows of unlike length, which lie in two groups. The long prompt is cached, so they start together.
        uneven = [endless | {"prompt": prompt(30, length), "max_tokens": 16} for length in (560, 5)]
        complete(server, "split", **uneven[0] | {"max_tokens": 1})
        assert together(server, "split", uneven) == together(server, "alone", uneven)

        # Drafts that are right at first, and then wrong.
        regex = {"prompt": prompt(4, 20), "structured_outputs": {"regex": "[a-z]{16}"}, "max_tokens": 30}
        expected = complete(server, "alone", **regex)
        text = expected["choices"][0]["text"]
        prediction = {"content": text[:10] + "qq" + text[12:]}
        with drafts_are_free(server):
            drafted = complete(server, "split", **regex, prediction=prediction)
        assert said(drafted) == said(expected)
        assert metric(server, 'vllm:spec_decode_num_accepted_tokens_total{model_name="split"}') > 0

        # The tightest Mac is a node, with room for the rows to start but not for all of them to grow.
        leader_s, node_s = budgets_that_preempt(folder, parts, growing)
        nodes[-1].write_config(config(on_node, memory_budget=node_s))
        wait_until(lambda: server.card("split")["stats"]["memory_budget"] <= leader_s)

        def is_preempted():
            """After a slow prefill, one row may run ahead and end before the others need its room."""
            assert said(complete(server, "split", **growing)) == said(complete(server, "alone", **growing))
            only_windows = (kind, split, ranks) == ("window", "pipeline", 3)  # that node's rows do not grow
            return only_windows or server.card("split")["stats"]["preemptions"]

        wait_until(is_preempted, 300)
        wait_until(lambda: server.card("split")["parts"][-1]["memory_used"] <= node_s)
        nodes[-1].write_config(config(on_node, memory_budget=AMPLE))
        wait_until(lambda: server.card("split")["stats"]["memory_budget"] > 100e6)

        expected = said(complete(server, "alone", **long))
        assert said(complete(server, "split", **long)) == expected
        others = [other for node in nodes for other in node.ranks()]
        wait_until(lambda: cpu_seconds_in_a_second(others) < 0.1)  # once its cache is written, it sleeps
        assert server.card("split")["restarts"] == 0

        assert server.stop() == 0
        assert not any(node.ranks() for node in nodes)
        server.start()
        again = complete(server, "split", **long)
        assert said(again) == expected
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 110


@pytest.mark.skipif(CASES is not EVERY_CASE, reason="MLXD_TEST_SPLITS is not all")
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("kind", "split"),
    [
        ("qwen3.5", "pipeline"),
        ("qwen3-vl-experts", "pipeline"),
        ("qwen3-vl", "tensor"),
        ("ministral3", "pipeline"),
    ],
)
def test_images_over_a_split(tmp_path, vision_model, kind, split):
    folder = shutil.copytree(vision_model(kind), tmp_path / "model")
    if split == "tensor":
        double_key_value_heads(folder)
    images = [f"data:image/png;base64,{vision.encoded(image)}" for image in vision.IMAGES]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    common = {
        "logit_bias": dict.fromkeys(range(vision.FIRST_MARKER, vision.VOCABULARY), -100),
        "max_tokens": 6,
        "logprobs": True,
        "enable_thinking": False,
    }
    requests = [
        common | {"messages": [{"role": "user", "content": [*shown, {"type": "text", "text": "What?"}]}]}
        for shown in (parts, parts[::-1], [])
    ]
    with Node(tmp_path / "node", config(table("split", folder))) as node:
        tables = table("alone", folder) + table("split", folder, nodes=[node.address], split=split)
        with Server(tmp_path / "leader", config=config(tables)) as server:
            expected = logprobs(together(server, "alone", requests))
            assert not np.allclose(expected[0], expected[1], atol=1e-3), "the images make no difference"
            assert np.allclose(logprobs(together(server, "split", requests)), expected, atol=1e-3)
            assert server.card("split")["restarts"] == 0


def logprobs(replies):
    return [[entry["logprob"] for entry in choice["logprobs"]["content"]] for choice, _ in replies]


def double_key_value_heads(folder):
    """The tiny vision models have one, which two ranks cannot share."""
    settings = json.loads((folder / "config.json").read_text())
    settings["text_config"]["num_key_value_heads"] = 2
    (folder / "config.json").write_text(json.dumps(settings))
    weights = load_file(folder / "model.safetensors")
    for name in [
        name for name in weights if name.endswith(("self_attn.k_proj.weight", "self_attn.v_proj.weight"))
    ]:
        weights[name] = np.concatenate([weights[name], weights[name][::-1]])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
