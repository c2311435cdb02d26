"""A config with every key of a release keeps its meaning. Add to this file, and never change its configs."""

import json
import math

from mlxd.daemon.catalog.live import LiveConfig
from mlxd.daemon.home import Home

CONFIG = """
host = "0.0.0.0"
port = 9000
api_keys = ["one", "two"]
allow_no_key = true
allowed_origins = ["https://*.Example.com/"]
allowed_hosts = ["Studio.local"]
max_body = "2MiB"
max_queue = 7
memory_budget = "48GB"
disk_cache_size = "1.5 GB"
hang_timeout = "2m"
drain_timeout = 3
discover = false
model_folders = ["more"]
fallback = "short"

[defaults]
top_k = 40
idle_timeout = "never"

[models.main]
model = "./large"
aliases = ["short"]
kind = "generate"
temperature = 0.5
top_p = 0.9
min_p = 0.05
repetition_penalty = 1.1
presence_penalty = 0.2
frequency_penalty = -0.3
max_tokens = 100
thinking = true
reasoning_effort = "high"
thinking_budget = 50
thinking_steering = true
thinking_wrap_up = "Enough."
reasoning_format = "raw"
chat_template_kwargs = { mood = "calm" }
context = 4096
speculation = true
pinned = true
memory_share = "20GB"
max_batch = 8
draft_model = "small"
mtp_path = "head.safetensors"
prefix_cache = true
disk_cache = true
kv_bits = 8
wire_memory = false
trust_remote_code = true
chat_template = "own.jinja"
"""
SERVER = {
    "host": "0.0.0.0",
    "port": 9000,
    "api_keys": ["one", "two"],
    "allow_no_key": True,
    "allowed_origins": ["https://*.example.com"],
    "allowed_hosts": ["studio.local"],
    "max_body": 2 * 2**20,
    "max_queue": 7,
    "memory_budget": 48e9,
    "disk_cache_size": 1.5e9,
    "hang_timeout": 120,
    "drain_timeout": 3,
}
REQUESTS = {
    "temperature": 0.5,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.05,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.2,
    "frequency_penalty": -0.3,
    "max_tokens": 100,
    "thinking": True,
    "reasoning_effort": "high",
    "thinking_budget": 50,
    "thinking_steering": True,
    "thinking_wrap_up": "Enough.",
    "reasoning_format": "raw",
    "chat_template_kwargs": {"mood": "calm"},
    "context": 4096,
    "pinned": True,
    "idle_timeout": math.inf,
}


def picked(record, expected):
    return {key: getattr(record, key) for key in expected}


def test_every_key_of_the_first_release_means_the_same(tmp_path):
    root = tmp_path.resolve()
    for name in ("large", "more/small"):
        (folder := root / name).mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 9}))
        (folder / "model.safetensors").touch()
        (folder / "tokenizer.json").touch()
    (root / "head.safetensors").touch()
    (root / "own.jinja").write_text("{{ messages }}")
    (root / "config.toml").write_text(CONFIG)

    live = LiveConfig(Home(root), {}, {})
    assert picked(live.config, SERVER) == SERVER
    assert list(live.catalog.models) == ["main", "short", "small"]
    main, fallback = live.catalog.find("main"), live.catalog.find("gpt-4")
    assert (fallback.name, fallback.key, fallback.settings) == ("short", main.key, main.settings)
    assert picked(main.settings, REQUESTS) == REQUESTS
    worker = {
        "folder": str(root / "large"),
        "kind": "generate",
        "memory_budget": 20e9,
        "max_batch": 8,
        "speculation": True,
        "draft_folder": str(root / "more/small"),
        "mtp_path": str(root / "head.safetensors"),
        "prefix_cache": True,
        "kv_bits": 8,
        "wire_memory": False,
        "trust_remote_code": True,
        "chat_template": "{{ messages }}",
    }
    assert picked(main.load, worker) == worker
    assert (main.load.disk_cache.folder, main.load.disk_cache.max_bytes) == (str(root / "cache"), 1.5e9)


CONFIG_0_2 = """
manage_models = "nobody"
image_hosts = ["NAS.local:8000"]
pause_after = "1m"
node_key = "6f1ed002ab5595859014ebf0951522d9c4a7e83b"
node_timeout = 90

[models.main]
model = "./large"
seed = 7
system = "Be brief."
stop = "END"
read_ahead = false
adapter = "tuned"
find_drafters = false
nodes = ["Studio.local", "10.0.0.2:9000"]
split = "pipeline"
rdma = false
"""


def test_every_key_that_the_second_release_added_means_the_same(tmp_path):
    (tmp_path / "config.toml").write_text(CONFIG_0_2)
    config = LiveConfig(Home(tmp_path), {}, {}).config
    server = {
        "manage_models": "nobody",
        "image_hosts": ["nas.local:8000"],
        "pause_after": 60,
        "node_key": "6f1ed002ab5595859014ebf0951522d9c4a7e83b",
        "node_timeout": 90,
    }
    model = {
        "seed": 7,
        "system": "Be brief.",
        "stop": ["END"],
        "read_ahead": False,
        "adapter": "tuned",
        "find_drafters": False,
        "nodes": ["studio.local:8081", "10.0.0.2:9000"],
        "split": "pipeline",
        "rdma": False,
    }
    assert picked(config, server) == server
    assert picked(config.models["main"], model) == model
