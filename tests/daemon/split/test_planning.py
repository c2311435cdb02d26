"""The decisions before a load, which take no process."""

import base64
import itertools
import random
import signal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxd.daemon.catalog.builder import build_catalog
from mlxd.daemon.config.file import ConfigError, parse_config
from mlxd.daemon.config.schema import Config
from mlxd.daemon.home import Home
from mlxd.daemon.pool.split import explain_load_failure
from mlxd.daemon.split import SplitError
from mlxd.daemon.split.division import divide, usable_modes
from mlxd.daemon.split.messages import RdmaPort, Start, decode_request
from mlxd.daemon.split.rdma import mesh
from mlxd.daemon.split.sameness import check_versions, versions
from mlxd.protocol.codec import encode
from mlxd.protocol.split import LayerSizes, Part, Peer
from support.nodes import table

NAMES = ["the leader", "the node a", "the node b"]


def test_a_pipeline_s_layers_follow_free_memory():
    layer_sizes = LayerSizes({}, [10] * 40, embedding_bytes=50, other_bytes=50)
    division = divide(layer_sizes, "pipeline", NAMES, [300, 400, 250], 500)
    assert division.layers == (10, 20, 10)
    assert division.weights == (200, 200, 150)
    assert [division.layer_range(rank)[0] for rank in range(3)] == [30, 10, 0]


def test_layers_that_share_a_cache_stay_together():
    layer_sizes = LayerSizes({}, [10] * 8, tied_layers=[2, 3, 4, 5, 7])
    assert divide(layer_sizes, "pipeline", NAMES[:2], [100, 100], 80).layers == (2, 6)


@given(st.lists(st.integers(1, 30), min_size=3, max_size=9), st.tuples(*[st.integers(1, 90)] * 3))
def test_a_pipeline_fits_whenever_any_division_does(layers, free):
    sizes = layers[::-1]
    possible = any(
        all(sum(part) < room for part, room in zip((sizes[:a], sizes[a:b], sizes[b:]), free, strict=True))
        for a, b in itertools.combinations(range(1, len(sizes)), 2)
    )
    if possible:
        assert sum(divide(LayerSizes({}, layers), "pipeline", NAMES, free, 0).layers) == len(layers)
    else:
        with pytest.raises(SplitError, match=r"the (leader|node .) has .* free"):
            divide(LayerSizes({}, layers), "pipeline", NAMES, free, 0)


def test_a_split_that_the_architecture_lacks_is_refused_with_the_other():
    layer_sizes = LayerSizes({"pipeline": "it has no pipeline"})
    assert usable_modes(layer_sizes, None) == ["tensor"]
    with pytest.raises(SplitError, match=r'no pipeline\. It can have split = "tensor"'):
        usable_modes(layer_sizes, "pipeline")


def test_another_version_names_the_mac_and_the_package():
    check_versions("the node a", versions())
    with pytest.raises(SplitError, match=r"the node a has mlx 0\.1"):
        check_versions("the node a", versions() | {"mlx": "0.1"})


def test_jaccl_needs_a_cable_of_its_own_between_every_pair():
    def mac(*addresses):
        return [RdmaPort(f"rdma_en{index}", address) for index, address in enumerate(addresses, 2)]

    a, b = mac("10.0.0.1/30", "10.0.0.5/30"), mac("10.0.0.9/30", "10.0.0.2/30")
    assert mesh([a, b, mac("10.0.0.6/30", "10.0.0.10/30")]) == [
        (None, "rdma_en2", "rdma_en3"),
        ("rdma_en3", None, "rdma_en2"),
        ("rdma_en2", "rdma_en3", None),
    ]
    assert mesh([a, b, mac("10.0.0.6/30")]) is None
    assert mesh([a, []]) is None
    assert mesh([mac(f"169.254.0.{host}/16") for host in (1, 2, 3)]) is None


@pytest.mark.parametrize(("rank", "address"), [(0, "127.0.0.1"), (2, "127.0.0.1"), (1, "0.0.0.0"), (1, "")])
def test_a_node_takes_only_a_later_rank_at_one_address(rank, address):
    peers = Peer("a", "127.0.0.1"), Peer("b", "127.0.0.1")
    start = Start("m", Part("tensor", 1, peers, (1, 1), b""), 1, 1, None, False)
    assert decode_request(encode(start)) == start
    start.part = Part("tensor", rank, (peers[0], Peer("b", address)), (1, 1), b"")
    with pytest.raises(msgspec.DecodeError):
        decode_request(encode(start))


@pytest.mark.parametrize(
    ("cause", "hinted"),
    [
        ("the node b:1: [ring] Couldn't connect (error: 65)", True),  # MLX's words for EHOSTUNREACH on macOS
        (f"it was ended by signal {signal.SIGALRM:d} (Alarm clock)", True),
        ("the node b:1: config.json is missing", False),
    ],
)
def test_a_ring_that_does_not_open_names_the_local_network_permission(monkeypatch, cause, hinted):
    monkeypatch.setattr("mlxd.daemon.mac.ON_MAC", True)
    message = explain_load_failure(cause, "ring")
    assert cause in message and ("Local Network" in message) == hinted


def test_random_keys_are_strong_enough():
    source = random.Random(0)
    for _ in range(500):
        assert Config(node_key=source.randbytes(32).hex()).node_key
        assert Config(node_key=base64.b64encode(source.randbytes(24)).decode()).node_key


@pytest.mark.parametrize(
    "key",
    [
        "short",
        "a" * 64,
        "password1234" * 4,
        "password1234" * 4 + "!",
        "0123456789abcdef 0123456789abcdeg",
        "abcdefghijklmnopqrstuvwxyz0123456789",
        "0" * 54 + "0123456789",
    ],
)
def test_a_weak_key_is_refused_and_never_shown(tmp_path, key):
    with pytest.raises(ConfigError, match="node_key") as error:
        parse_config(f'node_key = "{key}"', Home(tmp_path))
    assert key not in str(error.value)


@pytest.mark.parametrize("nodes", ['["a:0"]', '["http://a:1"]', '["::1"]', '["a", "A:8081"]', '"a:1"'])
def test_a_bad_list_of_nodes_is_refused(tmp_path, nodes):
    with pytest.raises(ConfigError, match="nodes"):
        parse_config(f"[models.m]\nnodes = {nodes}", Home(tmp_path))


def test_a_node_is_told_names_and_never_a_path(tmp_path, echo_folders):
    text = (
        "discover = false\n"
        + table("base", echo_folders["qwen3"])
        + table("big", "base", nodes=["Studio.local"])
    )
    model = build_catalog(parse_config(text, Home(tmp_path)), Home(tmp_path)).models["big"]
    assert model.shared_names == ("big", "base")
    assert model.load.split.nodes == ("studio.local:8081",)
