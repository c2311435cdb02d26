"""The daemon's parsers, on damaged input: each gives a usable value or its own error, and nothing else."""

import json
from contextlib import suppress
from pathlib import Path
from random import Random

import msgspec
import pytest

from mlxd.daemon.api.body import _parse, validate
from mlxd.daemon.api.ollama.context import Context, unpack
from mlxd.daemon.api.routes import ROUTES
from mlxd.daemon.api.sealed import seal, unseal
from mlxd.daemon.catalog.checkpoint import Unusable, read_checkpoint
from mlxd.daemon.catalog.drafter_finder import base_name
from mlxd.daemon.config.file import ConfigError, parse_config
from mlxd.daemon.config.units import format_size, parse_duration, parse_size
from mlxd.daemon.home import Home
from mlxd.daemon.library import LibraryError
from mlxd.daemon.library.names import has_word, hub_name, names_a_part, search_words, split_name
from mlxd.protocol.checkpoint import tensor_names
from mlxd.protocol.errors import RequestError
from mlxd.protocol.generation import Generation
from support import mutations

CONFIG = (Path(__file__).parents[2] / "deploy/config.toml").read_text("utf-8")
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
SAMPLING = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "seed": 1, "stop": ["a"], "max_tokens": 5}
TEXT = {"type": "text", "text": "a"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = SAMPLING | {
    "messages": [
        {"role": "system", "content": [TEXT]},
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "a", "reasoning_content": "b", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "a"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": "auto",
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    "logit_bias": {"1": 2},
    "chat_template_kwargs": {"enable_thinking": True},
}
OLLAMA = {"options": SAMPLING | {"num_predict": 3}, "keep_alive": "1h30m", "format": SCHEMA, "think": "low"}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "b"}}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": SAMPLING
    | {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [TEXT]},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "", "signature": seal("a")}, USE],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
    },
    "/v1/responses": {
        "instructions": "a",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [], "encrypted_content": seal("a")},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "function", **FUNCTION}, {"type": "custom", "name": "g"}],
        "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    "/api/chat": OLLAMA | {"messages": CHAT["messages"][1:2], "tools": CHAT["tools"]},
    "/api/generate": OLLAMA | {"prompt": "a", "system": "b", "context": Context("a", (("b", "c"),)).pack()},
    "/infill": {"input_prefix": "a", "input_extra": [{"text": "b"}], "n_indent": 1, "n_predict": 2},
    "/v1/completions": SAMPLING | {"prompt": [[1, 2]], "logprobs": 1},
    "/v1/embeddings": {"input": ["a"], "dimensions": 2},
    "/v1/rerank": {"query": "a", "documents": ["a", {"text": "b"}], "top_n": 1},
}
MODELS = {route.path: route.body for route in ROUTES}


def translate(path, raw):
    body = validate(_parse(bytearray(raw)), MODELS[path])
    if path == "/v1/responses":
        items = [item for item in body.items() if item.type != "item_reference"]  # the store resolves those
        return body.generation(items, body.toolbox(items))
    if path.startswith("/api/"):
        return (prompt := body.prompt()) and body.generation(prompt)
    return body.generation() if path in ("/v1/chat/completions", "/v1/messages", "/infill") else None


def check_body(random):
    """What is accepted must reach the worker: it is encoded, and decoded by its declared types."""
    path = random.choice(list(BODIES))
    data = BODIES[path] | {"model": "m"}
    for _ in range(random.randrange(3)):
        data = mutations.reshaped(random, data, [*mutations.HAZARDS, "\ud83d"])
    raw = json.dumps(data) if random.randrange(4) else mutations.mutated(random, json.dumps(data))
    try:
        generation = translate(path, raw.encode())
    except RequestError as error:
        assert str(error).encode()
    else:
        msgspec.msgpack.decode(msgspec.msgpack.encode(generation), type=Generation | None)


def check_sealed(random):
    thought = mutations.text(random)
    assert unseal(seal(thought)) == thought
    unseal(mutations.mutated(random, seal(thought))).encode()


def check_context(random):
    context = Context(mutations.text(random), ((mutations.text(random), "a"),) * random.randrange(3))
    assert unpack(context.pack()) == context
    with suppress(RequestError):
        unpack(mutations.mutated(random, context.pack(), [[-1], [2**70], [0xFFFF], [0x5B5B] * 600])).pack()


def check_units(random):
    size = random.randrange(100_000, 10**13)
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.051)
    atoms = [*"0.9 -eE٣²", "9" * 400, "GiB", "ms", "never"]
    text = mutations.mutated(random, random.choice(["24GB", "1.5 h", "512MiB", "90"]), atoms)
    with suppress(ValueError):
        assert 100_000 <= parse_size(text) < 2**63
    with suppress(ValueError):
        assert parse_duration(text) >= 0
    with suppress(RequestError):
        raw = json.dumps({"model": "m", "keep_alive": text}).encode()
        assert abs(validate(_parse(bytearray(raw)), MODELS["/api/chat"]).keep_alive) < float("inf")


def check_config(random):
    lines = [line for line in CONFIG.replace("\n# ", "\n").splitlines() if line[:1] == "[" or " = " in line]
    at = random.randrange(len(lines))
    if random.randrange(2) and " = " in lines[at]:
        lines[at] = f"{lines[at].partition(' = ')[0]} = {json.dumps(mutations.value(random))}"
    else:
        lines[at] = mutations.mutated(random, lines[at], [*mutations.HAZARDS, "“", "\r", "\0"])
    with suppress(ConfigError):
        parse_config("\n".join(lines), Home(Path("home")))


def check_names(random):
    atoms = [*"/:.?#%@ -_é", "%00", "%2F", "..", "tree", "main", ".git", ":latest", "_q4" * 40, "8b", "\n"]
    forms = ["a/b", "a/b/4bit", "hf.co/a/b:Q4", "https://huggingface.co/a/b/tree/main/4bit", "qwen3:8b-q4"]
    reference = mutations.mutated(random, random.choice(forms), atoms)
    with suppress(LibraryError):
        name = hub_name(reference)
        assert name.isprintable() and names_a_part(reference) in (True, False)
        assert "/".join(split_name(name)).rstrip("/") == name.rstrip("/")
        assert base_name(name) in name
        for word in filter(None, search_words(name)):
            has_word(name, word)


def check_checkpoint(random, folder):
    tensors = {"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}
    text = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 8, "layer_types": ["a"]}
    rope = {"type": "yarn", "factor": 2, "original_max_position_embeddings": 8}
    files = {
        "config.json": {
            "model_type": random.choice(["qwen3_5", "bert"]),
            "architectures": ["AForCausalLM"],
            "quantization": {"bits": 4},
            "vision_config": {"depth": 1},
            "text_config": text | {"max_position_embeddings": 8, "rope_scaling": rope},
        },
        "model.safetensors": tensors,
        "model.safetensors.index.json": {"weight_map": {"a": "model.safetensors"}},
        "modules.json": [{"path": ""}] * random.randrange(2),
        "tokenizer_config.json": {"model_max_length": 8},
    }
    damaged = random.choice(list(files))
    for name, data in files.items():
        raw = json.dumps(mutations.reshaped(random, data) if name == damaged else data).encode()
        if name == "model.safetensors":
            raw = len(raw).to_bytes(8, "little") + raw + bytes(4)
        if name == damaged and not random.randrange(3):
            raw = mutations.mutated(random, raw, [b"\xff", b"\0", b"[" * 2000, b"1e999", b"NaN"])
        (folder / name).write_bytes(raw)
    assert all(isinstance(name, str) for name in tensor_names(folder / "model.safetensors"))
    with suppress(Unusable):
        read_checkpoint(folder)


@pytest.mark.parametrize("path", BODIES)
def test_the_bodies_that_are_mutated_start_out_valid(path):
    translate(path, json.dumps(BODIES[path] | {"model": "m"}).encode())


@pytest.mark.parametrize(
    "check", [check_body, check_sealed, check_context, check_units, check_config, check_names]
)
def test_damaged_input(check):
    for seed in range(400):
        check(Random(seed))


def test_a_long_name_of_conversion_words_does_not_hang():
    name = "a" + "_q4" * 60 + "!"
    assert base_name(name) == name


def test_a_damaged_checkpoint(tmp_path):
    for seed in range(200):
        check_checkpoint(Random(seed), tmp_path)
