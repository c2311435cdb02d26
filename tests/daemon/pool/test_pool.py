"""Routing and supervision, on one real daemon with room for two of its three models."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from support.recital import Listener, copies, recital
from support.server import Server, is_gone, suspended, wait_until

SETTINGS = """
memory_budget = "90MB"
max_queue = 4
hang_timeout = 300
pause_after = 300
model_folders = ["later"]
defaults = { max_batch = 4, speculation = false, disk_cache = false }
models.short = { model = "a", max_tokens = 7, context = 600 }
models.fixed = { model = "a", memory_share = "40MB" }
models.huge = { model = "a", memory_share = "2GB" }
"""
ENDLESS = 30_000


@pytest.fixture(scope="module")
def server(tmp_path_factory, echo_folders):
    root = tmp_path_factory.mktemp("pool")
    config = SETTINGS + copies(echo_folders["qwen3"], root, "abc")
    with Server(root, config=config) as server:
        server.config = config
        yield server


@pytest.fixture(autouse=True)
def no_earlier_requests(server):
    """These tests count requests, and the end of an earlier test's client may not have been noticed yet."""
    for request in server.status()["requests"]:
        server.post("/admin/cancel", {"id": request["id"]})
    wait_until(lambda: not server.status()["requests"])


def admin(server, action, **body):
    response = server.post(f"/admin/{action}", body)
    assert response.status == 200, response.text
    return response.json()


def complete(server, model, tokens=20, seed=0):
    body, text = recital(model, tokens, seed)
    response = server.post("/v1/completions", body)
    assert response.status == 200, response.text
    assert response.json()["choices"][0]["text"] == text


def completion_tokens(server):
    return max(request["completion_tokens"] for request in server.status()["requests"])


@contextmanager
def reloaded(server, extra="", hang_timeout=300):
    server.write_config(extra + server.config.replace("hang_timeout = 300", f"hang_timeout = {hang_timeout}"))
    admin(server, "reload")
    try:
        yield
    finally:
        server.write_config(server.config)
        admin(server, "reload")


def frozen(server, model):
    return suspended(psutil.Process(admin(server, "load", model=model)["pid"]))


def test_first_requests_start_one_worker_with_the_whole_budget_and_profiles_share_it(server):
    admin(server, "unload", model="b")
    admin(server, "unload", model="c")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: complete(server, "a", seed=seed), range(6)))
    body, text = recital("short", 7)
    assert server.post("/v1/completions", body | {"max_tokens": None}).json()["choices"][0]["text"] == text
    assert server.post("/v1/completions", body | {"prompt": "x" * 600}).status == 400
    assert len(server.workers()) == 1
    assert (server.card("short")["context"], server.card("a")["stats"]["memory_budget"]) == (600, 90e6)


def test_the_next_model_loads_in_a_small_spare_process(server):
    spare = server.spare()
    wait_until(lambda: spare.memory_info().rss > 60e6 and not spare.cpu_percent(0.3))  # its imports are done
    assert spare.memory_info().rss < 200e6
    assert admin(server, "load", model="b")["pid"] == spare.pid
    assert wait_until(lambda: server.status()["spare_pid"]) != spare.pid


def test_a_model_that_cannot_fit_is_refused_with_the_figures(server):
    response = server.post("/v1/completions", recital("huge", 1)[0])
    assert response.status == 503
    assert "2.0 GB" in response.text
    assert "90.0 MB" in response.text
    assert server.get("/health").json()["status"] == "degraded"
    admin(server, "pin", model="c", pinned=False)
    admin(server, "reload")
    assert (server.card("huge")["state"], server.status()["health"]) == ("failed", "degraded")
    admin(server, "unload", model="huge")
    assert server.get("/health").json()["status"] == "ok"


def test_the_wrong_kind_of_model_is_a_bad_request(server):
    response = server.post("/v1/embeddings", {"model": "c", "input": "x"})
    assert (response.status, "text generation model" in response.text) == (400, True)


def test_a_full_queue_answers_429_and_clients_that_leave_free_it(server):
    listeners = [Listener(server, recital("a", ENDLESS)[0])]
    listeners[0].read(1)  # so that it is one of the four that run
    with frozen(server, "a"):
        listeners += [Listener(server, recital("a", ENDLESS)[0]) for _ in range(7)]
        wait_until(lambda: len(server.status()["requests"]) == 8)
        refusal = server.post("/v1/completions", recital("a", 1)[0])
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    listeners[0].read(completion_tokens(server) + 1)
    for listener in listeners:
        listener.close()
    wait_until(lambda: not server.status()["requests"])
    complete(server, "a")
    wait_until(lambda: server.card("a")["stats"]["running"] == server.card("a")["stats"]["waiting"] == 0)


def test_the_owner_can_cancel_a_request(server):
    listener = Listener(server, recital("a", ENDLESS)[0])
    listener.read(1)
    (request,) = server.status()["requests"]
    assert (request["phase"], request["prompt_tokens"]) == ("decode", 512)
    admin(server, "cancel", id=request["id"])
    listener.read()
    assert (listener.finish, "cancelled" in listener.error) == (None, True)


def test_a_slow_reader_gives_up_its_place_and_loses_nothing(server):
    body, text = recital("a", ENDLESS)
    listener = Listener(server, body | {"logprobs": 20}, narrow=True)
    listener.read(1)
    wait_until(lambda: server.status()["requests"][0]["phase"] == "paused")
    wait_until(lambda: server.card("a")["stats"]["running"] == 0)
    received = listener.read(completion_tokens(server) + 50)
    listener.close()
    assert (received, listener.error) == (text[: len(received)], None)
    wait_until(lambda: not server.status()["requests"])


def test_a_reply_resumes_after_a_kill_and_a_freeze_and_other_models_never_notice(server):
    other = admin(server, "load", model="b")["pid"]
    body, text = recital("a", ENDLESS)
    listener = Listener(server, body)
    listener.read(50)
    restarts = server.card("a")["restarts"]
    with suspended(server.spare()):  # or the error would show only for as long as a load takes
        os.kill(server.card("a")["pid"], signal.SIGKILL)
        wait_until(lambda: server.get("/health").json()["models"]["a"]["error"])
        assert server.get("/health").json()["status"] == "degraded"
        complete(server, "b")
    admin(server, "load", model="a")
    listener.read(completion_tokens(server) + 50)
    with frozen(server, "a") as hung, reloaded(server, hang_timeout=1):
        wait_until(lambda: is_gone(hung))
    wait_until(lambda: "the worker is lost (it hung" in server.output())
    received = listener.read(completion_tokens(server) + 50)
    listener.close()
    assert (received, listener.error) == (text[: len(received)], None)
    assert (server.card("a")["restarts"], server.card("b")["pid"]) == (restarts + 2, other)
    assert server.card("a")["stats"]["memory_budget"] == pytest.approx(45e6, rel=0.01)


def test_a_busy_model_finishes_and_leaves_for_a_waiting_one_and_a_pinned_one_stays(server):
    admin(server, "pin", model="b")
    pinned = admin(server, "load", model="b")["pid"]
    with frozen(server, "a") as first, ThreadPoolExecutor(3) as pool:
        replies = []
        for model in "aca":  # the second `a` must not keep its worker from making room for `c`
            replies.append(pool.submit(complete, server, model, 200))
            wait_until(lambda: len(server.status()["requests"]) == len(replies))
        assert server.card("c")["state"] == "stopped"
        first.resume()
        replies[0].result()
        replies[1].result()
        wait_until(lambda: not first.is_running())  # `c` may start, and answer, while it is still exiting
        replies[2].result()
    assert server.card("b")["pid"] == pinned
    admin(server, "pin", model="a")
    assert "pinned models hold" in server.post("/admin/load", {"model": "fixed"}).text
    admin(server, "unload", model="fixed")
    admin(server, "pin", model="a", pinned=False)
    admin(server, "pin", model="b", pinned=False)


def test_a_shared_worker_stays_for_the_idle_timeout_of_each_name_that_has_used_it(server):
    with reloaded(server, 'models.lasting = { model = "a", idle_timeout = "never" }\n'):
        assert admin(server, "load", model="a")["expires"]
        for name in ("lasting", "a"):
            assert admin(server, "load", model=name)["expires"] is None
        assert admin(server, "load", model="a", keep_alive=3600)["expires"]
        admin(server, "unload", model="a")
        assert admin(server, "load", model="a")["expires"]  # `lasting` has not used this load
    assert admin(server, "load", model="a")["expires"]


def test_a_request_during_an_idle_unload_waits_and_succeeds(server):
    with frozen(server, "a") as leaving:
        admin(server, "load", model="a", keep_alive=0.1)
        wait_until(lambda: server.card("a")["state"] == "stopping")
        body, text = recital("a", 20)
        listener = Listener(server, body)
        wait_until(lambda: server.status()["requests"])
    assert listener.read() == text
    assert not leaving.is_running()


def test_a_busy_model_shows_that_it_is_unloading_and_finishes_first(server):
    body, text = recital("a", 100)
    with ThreadPoolExecutor(1) as pool:
        with frozen(server, "a"):
            listener = Listener(server, body)
            wait_until(lambda: server.status()["requests"])
            unloaded = pool.submit(admin, server, "unload", model="a")
            wait_until(lambda: server.card("a")["state"] == "unloading")
        assert (listener.read(), unloaded.result()["state"]) == (text, "stopped")


def test_a_reply_outlasts_the_removal_of_its_model(server):
    body, text = recital("b", 100)
    with frozen(server, "b") as worker:
        listener = Listener(server, body)
        wait_until(lambda: server.status()["requests"])
        server.write_config(server.config.replace("models.b.", "#"))
        assert "b" not in admin(server, "reload")["models"]
    assert listener.read() == text
    wait_until(lambda: not worker.is_running())
    server.write_config(server.config)
    admin(server, "reload")


def test_a_new_folder_is_offered_and_says_why_it_does_not_load(server, echo_folders):
    folder = shutil.copytree(echo_folders["qwen3"], server.home / "later/damaged")
    (folder / "model.safetensors").write_bytes(b"damaged")
    wait_until(lambda: server.get("/v1/models/damaged").status == 200)
    response = server.post("/v1/completions", recital("damaged", 1)[0])
    failed = server.card("damaged")
    assert (response.status, failed["state"]) == (503, "failed")
    assert failed["error"] in response.json()["error"]["message"]
    assert "damaged" not in server.get("/v1/models").text + server.get("/api/tags").text


def test_a_guess_at_a_size_counts_only_until_the_first_load(server, echo_folders):
    folder = shutil.copytree(echo_folders["qwen3"], server.home / "overrated")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"kv_lora_rank": 10**5, "qk_rope_head_dim": 1}))
    with reloaded(server, 'models.overrated.model = "./overrated"\n'):
        admin(server, "load", model="overrated")
        assert [one["name"] for one in server.status()["models"] if one["pid"]] == ["overrated"]
        admin(server, "load", model="a")
        assert server.card("overrated")["state"] == "ready"


def test_a_model_that_keeps_crashing_backs_off_and_reports_why(server, echo_folders):
    """Its own code never returns, so no process of it can be ready before it is killed."""
    folder = shutil.copytree(echo_folders["qwen3"], server.home / "stuck")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_file": "own.py"}))
    (folder / "own.py").write_text("import threading\nthreading.Event().wait()")
    with reloaded(server, 'models.stuck = { model = "./stuck", trust_remote_code = true }\n'):
        listener, killed = Listener(server, recital("stuck", 1)[0]), set()
        while len(killed) < 5:
            (pid,) = wait_until(lambda: {server.card("stuck")["pid"]} - killed - {None})
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
        listener.read()
        assert "crashed 5 times in a row" in listener.error
        assert "signal 9" in server.get("/health").json()["models"]["stuck"]["error"]
    assert "starting another in 1.8 s" in server.output()
