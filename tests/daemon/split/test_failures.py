"""What is checked before a load, and what happens when a node is lost. One leader and one node serve all."""

import asyncio
import errno
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from socket import create_connection
from types import SimpleNamespace

import psutil
import pytest
import zmq

from mlxd.daemon.catalog.builder import build_catalog
from mlxd.daemon.catalog.catalog import Catalog
from mlxd.daemon.catalog.live import LiveConfig
from mlxd.daemon.cli.children import MLXD
from mlxd.daemon.cli.splits import check_splits
from mlxd.daemon.config.file import parse_config
from mlxd.daemon.config.schema import Config
from mlxd.daemon.home import Home
from mlxd.daemon.pool.processes.launcher import Launcher
from mlxd.daemon.pool.processes.watchdog import ActivityProbe
from mlxd.daemon.pool.worker import Worker
from mlxd.daemon.split import messages
from mlxd.daemon.split.key import shared_secret
from mlxd.protocol.codec import encode
from mlxd.protocol.curve import prove
from support.nodes import CHECKPOINTS, KEY, Node, config, table
from support.recital import Listener
from support.server import Server, free_port, is_gone, scratch_environment, suspended, wait_until

pytestmark = pytest.mark.timeout(600)
OTHER_KEY = KEY[::-1]
SETTINGS = {"memory_budget": "8GB", "hang_timeout": 600, "node_timeout": 600}
ROOM_FOR_ONE = 20_000_000  # on the node, where one part's floor then takes it all
REQUEST = {
    "prompt": [5, 6, 7],
    "max_tokens": 4,
    "seed": 3,
    "logit_bias": dict.fromkeys(range(94, 320), -100),  # each token that is left is one character
}
ENDLESS = 30_000  # tokens, so that a reply is still running whenever a test gets to interrupt it


@pytest.fixture(scope="module")
def macs(tmp_path_factory):
    from support import tiny

    root, (kind, shape) = tmp_path_factory.mktemp("macs"), CHECKPOINTS["full"]
    shape = shape | {"max_position_embeddings": 2 * ENDLESS}
    folder = tiny.build(kind, root / "model", **shape)
    copy = shutil.copytree(folder, root / "copy")
    retrained = tiny.build(kind, root / "retrained", seed=1, **shape)
    node_tables = table("split", copy) + table("second", copy) + table("retrained", retrained)
    with Node(root / "node", config(node_tables)) as node:
        tables = table("alone", folder) + table("absent", folder, nodes=[f"127.0.0.1:{free_port()}"])
        for size, name in enumerate(("split", "second", "retrained", "unknown"), 4):  # a worker for each
            tables += table(name, folder, nodes=[node.address], max_batch=size, memory_share="1GB")
        with Server(root / "leader", config=config(tables, **SETTINGS)) as server:
            assert server.post("/admin/load", {"model": "alone"}).status == 200
            yield SimpleNamespace(server=server, node=node, on_node=node_tables, tables=tables)


def complete(macs, model, tokens):
    response = macs.server.post("/v1/completions", REQUEST | {"model": model, "max_tokens": tokens})
    assert response.status == 200, response.text
    return response.json()["choices"][0]["text"]


def begun_reply(macs):
    listener = Listener(macs.server, REQUEST | {"model": "split", "max_tokens": ENDLESS})
    assert listener.read(1), listener.error
    return listener


@contextmanager
def outlasted_by_a_reply(macs):
    """Yields the ranks, which the block ends. The reply must go on as one process would have given it."""
    with closing(begun_reply(macs)) as listener:
        yield (lost := ranks(macs))
        wait_until(lambda: macs.server.card("split")["pid"] != lost[0].pid)  # none of its tokens is to come
        length = macs.server.status()["requests"][-1]["completion_tokens"] + 40
        text = listener.read(length)[:length]
    assert (text, listener.error) == (complete(macs, "alone", length), None)
    assert all(map(is_gone, lost))
    assert complete(macs, "split", 4) == text[:4]  # a reply that ends also starts the back-off afresh


@contextmanager
def reconfigured(macs, **settings):
    def reload(changes):
        macs.server.write_config(config(macs.tables, **SETTINGS | changes))
        assert macs.server.post("/admin/reload").status == 200

    reload(settings)
    try:
        yield
    finally:
        reload({})


@contextmanager
def held_busy(macs, name):
    """Yields the model's suspended process, which has a request. That must succeed after the block."""
    with ThreadPoolExecutor() as threads:
        with suspended(leader := psutil.Process(macs.server.card(name)["pid"])):
            reply = threads.submit(complete, macs, name, 4)
            wait_until(lambda: name in [each["model"] for each in macs.server.status()["requests"]])
            for _ in range(2):  # the second poll tells the node of the request, if the first did not
                last = on_node(macs, name)["round_trip"]
                wait_until(lambda last=last: on_node(macs, name)["round_trip"] != last)
            yield leader
        reply.result()


def on_node(macs, name):
    return macs.server.card(name)["parts"][1]


def set_node_budget(macs, budget):
    macs.node.write_config(config(macs.on_node, memory_budget=budget))


def ranks(macs):
    return [psutil.Process(macs.server.card("split")["pid"]), *macs.node.ranks()]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("absent", "does not take connections"),
        ("unknown", "it has no model named 'unknown'"),
        ("retrained", "its model.safetensors differs"),
    ],
)
def test_a_mismatch_names_the_mac_and_loads_nothing(macs, model, cause):
    before = macs.node.ranks()
    response = macs.server.post("/v1/completions", REQUEST | {"model": model})
    assert response.status == 503
    assert cause in response.text and "the node 127.0.0.1:" in response.text
    assert macs.node.ranks() == before and not macs.server.card(model)["pid"]


def test_a_wrong_key_is_refused(macs):
    stranger = parse_config(config(macs.tables, key=OTHER_KEY, discover=False), Home(macs.node.home))
    model = build_catalog(stranger, Home(macs.node.home)).models["split"]
    ((passed, message),) = check_splits(Catalog({"split": model}), stranger, 10**9)
    assert not passed and f"{macs.node.address} refused the key" in message


@pytest.mark.parametrize("on_mac", [True, False])
def test_a_denied_connection_names_the_local_network_permission(macs, monkeypatch, on_mac):
    def denied(*_):
        raise OSError(errno.EHOSTUNREACH, "No route to host")  # what macOS answers

    settings = parse_config(config(macs.tables, discover=False), Home(macs.node.home))
    model = build_catalog(settings, Home(macs.node.home)).models["split"]
    monkeypatch.setattr("socket.create_connection", denied)
    monkeypatch.setattr("mlxd.daemon.mac.ON_MAC", on_mac)
    ((passed, message),) = check_splits(Catalog({"split": model}), settings, 10**9)
    assert not passed and "No route to host" in message and "start `mlxd node`" not in message
    assert ("Local Network" in message and "--system" in message) == on_mac


def test_a_leader_with_no_descriptor_left_fails_the_model_and_gives_its_memory_back(
    macs, tmp_path, monkeypatch
):
    def exhausted(*_):
        raise zmq.ZMQError(errno.EMFILE)

    async def load():
        live = LiveConfig(Home(tmp_path), {}, {})
        worker = Worker(live.catalog.models["split"], live, Launcher(tmp_path, print), lambda: None)
        worker.start(10**9, 10**9)
        await worker.stopped()
        return worker

    Home(tmp_path).config.write_text(config(macs.tables, discover=False))
    monkeypatch.setattr("mlxd.daemon.split.session.NodeClient", exhausted)
    monkeypatch.setattr("mlxd.daemon.pool.backoff._MAX_RESTART_SECONDS", 0)
    worker = asyncio.run(load())
    assert (worker.state, worker.holds) == ("failed", 0) and "Too many open files" in worker.error


def test_a_node_needs_a_key_to_start(tmp_path):
    done = subprocess.run([*MLXD, "node"], env=scratch_environment(tmp_path), capture_output=True, text=True)
    assert done.returncode == 1 and "node_key is not set" in done.stderr


@pytest.mark.parametrize("client", ["right", "plain", "another key pair"])
def test_a_node_answers_only_the_leader_s_key_pair(macs, client):
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.linger = 0
        if client != "plain":
            prove(socket, shared_secret(Config(node_key=KEY)))
        if client == "another key pair":
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.connect(f"tcp://{macs.node.address}")
        with suppress(zmq.Again):  # a socket that has already been refused would wait to send for ever
            socket.send(b"not a message", zmq.NOBLOCK)
        assert bool(socket.poll(30_000 if client == "right" else 500)) == (client == "right")
        if client == "right":
            assert isinstance(messages.decode_reply(socket.recv()), messages.Refusal)
            socket.send(encode(messages.Describe([str(macs.node.home.parent.parent / "copy")])))
            assert "no model named" in messages.decode_reply(socket.recv()).cause


def test_a_rank_that_waits_for_a_slower_leader_does_not_look_hung(macs):
    with ThreadPoolExecutor() as threads:
        with suspended(macs.server.spare()):
            loading = threads.submit(macs.server.post, "/admin/load", {"model": "split"})
            (rank,) = wait_until(macs.node.ranks)
            probe = ActivityProbe(rank.pid)
            wait_until(rank.net_connections)  # it has begun to load
            for _ in range(3):
                wait_until(lambda: not probe.active())
                wait_until(probe.active, 20)
        assert loading.result().status == 200


def test_a_loaded_split_listens_only_for_plans_and_limits_their_size(macs):
    assert macs.server.post("/admin/load", {"model": "split"}).status == 200
    listening = [each for rank in ranks(macs) for each in rank.net_connections() if each.status == "LISTEN"]
    ((host, port),) = [each.laddr for each in listening]
    assert host == "127.0.0.1"
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"CURVE".ljust(52, b"\0")
    with create_connection((host, port), timeout=10) as connection:  # ZeroMQ ends any handshake after 30 s
        connection.sendall(greeting + b"\x06" + (1 << 29).to_bytes(8, "big"))  # the header of a long frame
        while connection.recv(4096):
            pass
    reply = macs.server.post("/v1/completions", REQUEST | {"model": "split", "max_tokens": 2})
    assert reply.status == 200 and not macs.server.card("split")["restarts"]


def test_a_reply_resumes_when_a_killed_node_returns(macs):
    with outlasted_by_a_reply(macs) as lost:
        macs.node.process.kill()
        wait_until(lambda: all(map(is_gone, lost)))
        assert complete(macs, "alone", 2)
        assert macs.node.address in wait_until(lambda: macs.server.card("split")["error"])
        assert [part["state"] for part in macs.server.card("split")["parts"]] == ["ended", "lost"]
        macs.node.start()
    assert macs.server.card("split")["restarts"] and not macs.server.card("alone")["restarts"]


def test_ps_doctor_and_the_metrics_show_each_part(macs):
    assert macs.server.post("/admin/load", {"model": "split"}).status == 200
    wait_until(lambda: macs.server.card("split")["parts"][1]["state"] == "ready")
    rows = macs.server.run("ps").output.splitlines()
    (row,) = [row for row in rows if macs.node.address in row and row.startswith("split ")]
    assert "layers 0-" in row and "ready" in row and "ring" in row
    series = f'mlxd_part_memory_bytes{{model_name="split",node="{macs.node.address}",use="weights"}}'
    assert series in macs.server.get("/metrics").text
    assert "is a node" in macs.node.run("ps").output


def test_doctor_checks_every_split(macs):
    report = macs.server.run("doctor").output
    assert "split: every Mac is ready for a pipeline split over ring" in report
    assert "model.safetensors differs" in report
    assert f"running at {macs.node.address}" in macs.node.run("doctor").output


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_reply_outlasts_any_rank(macs, rank, number):
    with outlasted_by_a_reply(macs) as lost:
        lost[rank].send_signal(number)
        if (rank, number) == (0, signal.SIGSTOP):  # only the watchdog ends a frozen leader
            with reconfigured(macs, hang_timeout=3):
                wait_until(lambda: is_gone(lost[0]))


def test_a_load_waits_for_a_busy_model_s_room_on_the_node_and_reads_nothing_meanwhile(macs):
    assert macs.server.post("/admin/load", {"model": "split"}).status == 200
    set_node_budget(macs, ROOM_FOR_ONE)
    wait_until(lambda: on_node(macs, "split")["memory_budget"] == ROOM_FOR_ONE)
    loads = macs.server.output().count("second: loading")
    with reconfigured(macs, node_timeout=1), held_busy(macs, "split"):
        refused = macs.server.post("/admin/load", {"model": "second"})
    assert refused.status == 503 and "of which other models hold: split" in refused.text
    assert macs.server.output().count("second: loading") == loads


def test_models_share_a_node_s_budget_and_a_reply_waits_until_an_idle_one_gives_way(macs):
    server, budget = macs.server, 200_000_000
    set_node_budget(macs, budget)
    assert server.post("/admin/load", {"model": "split"}).status == 200
    wait_until(lambda: on_node(macs, "split")["memory_budget"] == budget)
    assert server.post("/admin/load", {"model": "second"}).status == 200
    assert on_node(macs, "split")["memory_budget"] + on_node(macs, "second")["memory_budget"] <= budget

    with (
        reconfigured(macs, node_timeout=1),
        held_busy(macs, "second") as interrupted,
        held_busy(macs, "split"),
    ):
        set_node_budget(macs, ROOM_FOR_ONE)
        wait_until(lambda: on_node(macs, "split")["memory_budget"] == ROOM_FOR_ONE)
        loads = server.output().count("second: loading")
        interrupted.kill()
        wait_until(lambda: server.output().count("second: unloading (the node") >= 2)  # after node_timeout
        assert server.output().count("second: loading") == loads
    assert not server.card("split")["parts"] and on_node(macs, "second")["memory_budget"] <= ROOM_FOR_ONE
    server.post("/admin/unload", {"model": "second"})
    macs.node.write_config(config(macs.on_node))


def test_the_failure_of_an_idle_model_clears_when_its_node_returns(macs):
    assert macs.server.post("/admin/load", {"model": "split"}).status == 200
    macs.node.stop()
    wait_until(lambda: macs.server.card("split")["state"] == "failed")
    assert "start `mlxd node`" in macs.server.card("split")["error"]
    macs.node.start()
    wait_until(lambda: not macs.server.card("split")["error"])
    assert macs.server.card("split")["state"] == "stopped"


def test_a_frozen_node_ends_a_reply_with_the_cause_and_no_rank_is_left(macs):
    with closing(begun_reply(macs)) as listener, reconfigured(macs, node_timeout=1):
        lost = ranks(macs)
        with suspended(psutil.Process(macs.node.process.pid)), suspended(lost[1]):
            text = listener.read()
    assert text == complete(macs, "alone", len(text))
    assert macs.node.address in listener.error and "node_timeout" in listener.error
    wait_until(lambda: all(map(is_gone, lost)))


def test_no_rank_outlives_its_leader(macs):
    wait_until(lambda: macs.server.post("/admin/load", {"model": "split"}).status == 200)
    lost = ranks(macs)
    macs.server.process.kill()
    wait_until(lambda: all(map(is_gone, lost)))
