import signal
import subprocess
from itertools import takewhile

from support.server import MLXD


def test_the_owner_watches_prompts_and_raw_replies_and_none_reaches_the_disk(echo_server, scripter):
    script = "<think>\nHm, é.\n</think>\n\nA private answer<|im_end|>"
    message = scripter().message(script)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": echo_server.env}
    with subprocess.Popen([*MLXD, "logs", "--requests"], **pipes) as watch:
        try:
            assert "Watching" in watch.stderr.readline()
            body = {"model": scripter().name, "messages": [{"role": "user", "content": message}]}
            reply = echo_server.post("/v1/chat/completions", body).json()
            seen = "".join(takewhile(lambda line: "outcome=" not in line, watch.stdout))
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 0
    assert reply["choices"][0]["message"]["content"] == "A private answer"
    assert "prompt\n<|im_start|>user\n_\\x" in seen  # control characters are spelled out
    assert f"reply\n{script}\n" in seen

    log = subprocess.check_output([*MLXD, "logs"], env=echo_server.env, text=True)
    assert reply["id"].rpartition("-")[2] in log
    assert not any(b"private" in file.read_bytes() for file in echo_server.home.glob("logs/*"))
    assert "private" not in echo_server.output()

    secret = {"X-Owner-Key": (echo_server.home / "owner.key").read_text()}
    assert (echo_server.home / "owner.key").stat().st_mode & 0o077 == 0
    for headers in ({}, {"X-Owner-Key": "guess"}, secret | {"Via": "1.1 proxy"}):
        assert echo_server.get("/admin/requests", headers).status == 403
