"""A model over three ranks: `sudo .venv/bin/python benchmarks/split.py MODEL_FOLDER [SPLIT] [--faults]`.

Linux only. Each rank gets a network namespace of its own, joined by a bridge. It prints each rank's memory,
and what a step adds: the plans' messages, bytes and host time, and all that crosses the links. With --faults
it then kills, freezes and unplugs a node in the middle of a reply.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.nodes import Node, config, table
from support.server import Server, is_gone, wait_until

SUBNET = "192.0.2"  # reserved for documentation, and here it exists only inside the namespaces
QUESTION = [{"role": "user", "content": "Tell me about the moon."}]
TOKENS = 16


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def namespace(rank: int) -> Iterator[list[str]]:
    """Yields the start of a command that runs in it."""
    name = f"mlxd-{os.getpid()}-{rank}"
    ip(f"netns add {name}")
    try:
        ip(f"link add cable{rank} type veth peer name eth0 netns {name}")
        ip(f"link set cable{rank} master switch up")
        ip(f"-n {name} address add {SUBNET}.{rank + 1}/24 dev eth0")
        for device in ("lo", "eth0"):
            ip(f"-n {name} link set {device} up")
        yield ["ip", "netns", "exec", name]
    finally:
        ip(f"netns delete {name}")


def ask(server: Server, model: str, after: dict[int, Callable[[], None]]) -> tuple[str, str | None]:
    """The reply and any error. `after` is called by the number of chunks that have come."""
    body = {"model": model, "messages": QUESTION, "max_tokens": TOKENS, "temperature": 0, "stream": True}
    headers, parts = {"Content-Type": "application/json"}, []
    with urlopen(Request(f"{server.url}/v1/chat/completions", json.dumps(body).encode(), headers)) as lines:
        for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            if "error" in event:
                return "".join(parts), event["error"]["message"]
            if part := event["choices"][0]["delta"].get("content"):
                parts.append(part)
                after.get(len(parts), lambda: None)()
    return "".join(parts), None


def sample() -> tuple[float, int, int]:
    """The time, and the packets and bytes that the nodes have sent and been sent."""
    cables = [each for name, each in psutil.net_io_counters(pernic=True).items() if name.startswith("cable")]
    packets = sum(cable.packets_sent + cable.packets_recv for cable in cables)
    return time.perf_counter(), packets, sum(cable.bytes_sent + cable.bytes_recv for cable in cables)


def measure(server: Server, model: str) -> str:
    samples, first, last = [], 3, TOKENS - 3
    text, error = ask(server, model, dict.fromkeys((first, last), lambda: samples.append(sample())))
    assert not error, error
    seconds, packets, size = ((b - a) / (last - first) for a, b in zip(*samples, strict=True))
    print(f"\n{model}: {text!r}\n  a step: {1000 * seconds:.1f} ms")
    time.sleep(1.5)  # for the last reports
    own = server.card(model)
    for part in own["parts"] or [{"node": None, "pid": own["pid"]} | own["info"] | own["stats"]]:
        weights, used, rss = (
            part["weight_bytes"],
            part["memory_used"],
            psutil.Process(part["pid"]).memory_info().rss,
        )
        print(
            f"  {part['node'] or 'leader'}: weights {weights >> 20} MiB, used {used >> 20}, RSS {rss >> 20}"
        )
    if traffic := own["stats"]["traffic"]:
        messages, nbytes, spent = (
            traffic[key] / traffic["steps"] for key in ("messages", "bytes", "seconds")
        )
        print(f"  plans, a step: {messages:.0f} messages, {nbytes:.0f} bytes, {1e6 * spent:.0f} us to send")
        print(f"  on the two cables, a step: {packets:.0f} packets, {size / 1e3:.1f} kB")
    return text


def fault(
    server: Server, name: str, expected: str, harm: Callable[[], object], mend: Callable[[], object]
) -> None:
    """`mend` is called once the leader has noticed."""
    ranks, noticed = [], []

    def interrupt() -> None:
        ranks.extend(psutil.Process(part["pid"]) for part in server.card("split")["parts"])
        began = time.monotonic()
        harm()
        wait_until(lambda: is_gone(ranks[0]))
        noticed.append(time.monotonic() - began)
        mend()

    text, error = ask(server, "split", {3: interrupt})
    assert expected.startswith(text) if error else text == expected
    wait_until(lambda: all(map(is_gone, ranks)))
    print(f"{name}: noticed in {noticed[0]:.1f} s; {error or 'the same text'}; no rank left")


def faults(server: Server, node: Node, expected: str) -> None:
    mac: list[psutil.Process] = []

    def signal_mac(method: str) -> None:
        if method != "resume":
            mac[:] = [psutil.Process(node.process.pid), *node.ranks()]
        for process in mac:
            getattr(process, method)()

    def unplug() -> None:
        ip("link set cable2 nomaster")  # packets vanish, and neither end is told

    print()
    fault(server, "kill -9", expected, lambda: signal_mac("kill"), node.start)
    fault(server, "SIGSTOP", expected, lambda: signal_mac("suspend"), lambda: signal_mac("resume"))
    fault(server, "a cut link", expected, unplug, lambda: ip("link set cable2 master switch"))
    fault(server, "a link that stays cut", expected, unplug, lambda: None)


def main(folder: Path, split: dict[str, str], with_faults: bool) -> None:
    for command in ("link set lo up", "link add switch type bridge", "link set switch up"):
        ip(command)
    ip(f"address add {SUBNET}.1/24 dev switch")
    with ExitStack() as stack:
        root, on_node = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            config(table("split", folder)),
        )
        nodes = [
            stack.enter_context(
                Node(root / str(rank), on_node, f"{SUBNET}.{rank + 1}", stack.enter_context(namespace(rank)))
            )
            for rank in (1, 2)
        ]
        plain = {"speculation": False, "disk_cache": False}
        tables = table("alone", folder, **plain)
        tables += table("split", folder, nodes=[node.address for node in nodes], **plain, **split)
        server = stack.enter_context(Server(root / "leader", config=config(tables, node_timeout="30s")))
        expected = measure(server, "alone")
        server.post("/admin/unload", {"model": "alone"})
        assert measure(server, "split") == expected
        if with_faults:
            faults(server, nodes[-1], expected)


if __name__ == "__main__":
    if not os.environ.get("MLXD_OWN_NETWORK"):  # the leader's namespace, so that the machine's is left alone
        os.execvpe(
            "unshare", ["unshare", "--net", sys.executable, *sys.argv], os.environ | {"MLXD_OWN_NETWORK": "1"}
        )
    model, *rest = (argument for argument in sys.argv[1:] if argument != "--faults")
    main(Path(model).absolute(), {"split": rest[0]} if rest else {}, "--faults" in sys.argv)
