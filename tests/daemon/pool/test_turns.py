"""Two models on a real daemon, with room for one of them and one long context."""

import http.client
import json

import pytest

from support.pacing import PACED, paused
from support.recital import Listener, copies, recital
from support.server import Server, wait_until

SETTINGS = 'memory_budget = "3MB"\nhang_timeout = "5m"\npause_after = "5m"\ndefaults.speculation = false\n'
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
STREAMS = {
    "/v1/chat/completions": (CHAT | {"max_tokens": 1}, "[DONE]"),
    "/v1/messages": (CHAT | {"max_tokens": 1}, "message_stop"),
    "/v1/responses": ({"input": "Hi", "stream": True, "max_output_tokens": 16}, "response.incomplete"),
    "/api/chat": (CHAT | {"options": {"num_predict": 1}}, '"done":true'),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, echo_folders):
    root = tmp_path_factory.mktemp("turns")
    config = SETTINGS + copies(echo_folders["qwen3"], root, "ab")
    with Server(root, config=config, env=PACED) as server:
        server.config = config
        yield server


def waits(server):
    requests = server.status()["requests"]
    return {(request["model"], request["waiting_for"]) for request in requests}


def post(server, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=150)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    return connection


def test_waiting_streams_hear_from_the_server_and_a_long_reply_is_paused_and_never_cut(server):
    context = server.post("/admin/load", {"model": "a"}).json()["context"]
    body, text = recital("a", context - 512)
    with paused(server, after="Delta"):  # so that the reply is long on any machine
        long = Listener(server, body)
        long.read(1)
        connections = {path: post(server, path, body | {"model": "b"}) for path, (body, _) in STREAMS.items()}
        wait_until(lambda: ("b", "memory, held by a") in waits(server))
        later_body, later_text = recital("a", 20)
        later, overlong = Listener(server, later_body), Listener(server, recital("b", 1, 0, 2 * context)[0])
        wait_until(lambda: ("a", "b to have a turn at the memory") in waits(server))
        responses = {path: connection.getresponse() for path, connection in connections.items()}
        assert all(response.status == 200 and response.read1() for response in responses.values())
        assert (later.response.status, overlong.response.status) == (200, 200)
        server.write_config(server.config.replace('pause_after = "5m"', "pause_after = 1"))
        wait_until(lambda: server.card("a")["state"] == "stopping")
        server.write_config(server.config)  # or the slower the machine, the more turns the models take
        assert server.post("/admin/reload").status == 200
    for path, response in responses.items():
        assert STREAMS[path][1] in response.read().decode()
    assert (overlong.read(), "prompt is too long" in overlong.error) == ("", True)
    assert (long.read(), long.finish, later.read()) == (text, "length", later_text)
    assert server.card("a")["context"] == context
    log = server.output()
    assert "b: requests wait for memory, held by a" in log and "pausing 1 of its requests" in log


def test_a_request_that_waits_for_its_own_model_s_memory_says_so(server):
    context = server.post("/admin/load", {"model": "a"}).json()["context"]
    recitals = [recital("a", context // 3, seed, context * 2 // 3) for seed in range(2)]
    with paused(server, after="Delta"):  # so that the first cannot end before the second has come
        listeners = [Listener(server, body) for body, _ in recitals]
        wait_until(lambda: len(server.status()["requests"]) == 2)
        with paused(server, after="running=1,.*memory_full=True"):
            wait_until(lambda: ("a", "memory, held by running requests") in waits(server))
    assert [listener.read() for listener in listeners] == [text for _, text in recitals]


def test_an_idle_model_costs_another_none_of_its_context(server):
    context = server.post("/admin/load", {"model": "a"}).json()["context"]
    assert server.post("/admin/load", {"model": "b"}).status == 200
    assert server.card("a")["context"] == context
    body, text = recital("a", 10, prompt_tokens=context - 10)
    assert server.post("/v1/completions", body).json()["choices"][0]["text"] == text
