"""What the clients of other servers send."""

import pytest

from support.dialects import END, user
from support.server import Server, keyed_config

CHAT, TEXT, MESSAGES, RESPONSES, OLLAMA = PATHS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
    "/api/chat",
)
every_dialect = pytest.mark.parametrize("path", PATHS)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    """One model with random weights, whose replies are at most 6 tokens unless a request says otherwise."""
    config = keyed_config("key", {"tiny": tiny_model("full")}) + "\nmax_tokens = 6\ncontext = 80"
    with Server(tmp_path_factory.mktemp("server"), config=config, api_key="key") as server:
        yield server


def post(server, path, options=None, **fields):
    prompt = {TEXT: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}.get(f"/v1{path.removeprefix('/v1')}")
    options = {"temperature": 0} | (options or {})
    options = {"options": options} if path == OLLAMA else options
    body = {"model": "tiny", "stream": False, "enable_thinking": False}
    return server.post(path, body | (prompt or {"messages": user("Hi")}) | options | fields)


def reply(server, path, **options):
    """The text, and how many tokens it took."""
    response = post(server, path, options)
    assert response.status == 200, response.text
    body = response.json()
    if path == OLLAMA:
        return body["message"], body["eval_count"]
    if path in (CHAT, TEXT):
        return body["choices"][0].get("message") or body["choices"][0]["text"], body["usage"][
            "completion_tokens"
        ]
    content = body["content"] if path == MESSAGES else [item["content"] for item in body["output"]]
    return content, body["usage"]["output_tokens"]


@every_dialect
def test_a_limit_under_any_name_and_none_at_all(server, path):
    assert [reply(server, path, **limit)[1] for limit in ({}, {"n_predict": 3}, {"max_new_tokens": 4})] == [
        6,
        3,
        4,
    ]
    assert reply(server, path, max_tokens=-1) == reply(server, path, max_tokens=1_000)
    assert reply(server, path, n_predict=-1)[1] > 6


@every_dialect
@pytest.mark.parametrize("name", ["tiny:latest", None, ""])
def test_the_model_by_ollamas_tag_or_by_no_name(server, path, name):
    assert post(server, path, model=name).json()["model"] == (name or "tiny")


def test_routes_answer_without_their_version_and_still_need_the_key(server):
    for path in (CHAT, TEXT, MESSAGES, RESPONSES):
        assert post(server, path.removeprefix("/v1")).json().keys() == post(server, path).json().keys()
    assert server.get("/models/tiny:latest").json()["id"] == "tiny"
    assert server.get("/models", {"Authorization": ""}).status == 401
    assert server.post("/messages", {}).json()["type"] == "error"


def test_with_several_models_a_request_must_name_one(echo_server):
    response = echo_server.post(CHAT, {"messages": user("Hi")})
    assert response.status == 400 and "`model` is required. This server offers" in response.text


@every_dialect
def test_the_repetition_penalty_looks_back_as_far_as_asked(server, path):
    def penalized(**window):
        return reply(server, path, max_tokens=30, repeat_penalty=0.3, **window)

    assert penalized(repeat_last_n=256) == penalized(repeat_last_n=-1) == penalized()
    assert penalized(repeat_last_n=1) == penalized(repetition_context_size=1) != penalized()
    assert penalized(repeat_last_n=0) == reply(server, path, max_tokens=30)


@every_dialect
@pytest.mark.parametrize("field", [{"adapters": "/some/folder"}, {"lora": [{"id": 0, "scale": 1}]}], ids=str)
def test_a_request_cannot_name_an_adapter(server, path, field):
    for response in (post(server, path, field), post(server, path, **field)):
        assert response.status == 400 and next(iter(field)) in response.text


def test_automatic_truncation_is_taken_while_the_prompt_fits(server):
    response = post(server, RESPONSES, truncation="auto", max_output_tokens=-1).json()
    assert (response["truncation"], response["max_output_tokens"]) == ("auto", None)
    assert "too long" in post(server, RESPONSES, truncation="auto", input="a b " * 100).text


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES, OLLAMA])
def test_a_reply_goes_on_past_its_end_for_as_long_as_asked(echo_server, qwen, path):
    def length(script, **options):
        prompt = {"input" if path == RESPONSES else "messages": user(qwen.message(script))}
        options["max_tokens"] = 20
        body = (
            {"model": qwen.name, "stream": False}
            | prompt
            | ({"options": options} if path == OLLAMA else options)
        )
        answer = echo_server.post(path, body).json()
        usage = answer.get("usage") or {"output_tokens": answer["eval_count"]}
        return usage.get("output_tokens") or usage["completion_tokens"]

    ending = "1" + END * 9
    assert [length(ending, min_tokens=least) for least in (0, 1, 2, 5)] == [2, 2, 3, 6]
    assert length(ending, ignore_eos=True) == 20
    assert length("12121212", stop=["2"], min_tokens=4) == 6
    assert length("12121212", stop=["2"], ignore_eos=True) == 2


def test_a_complete_grammar_ends_a_reply_that_is_told_to_go_on(echo_server, qwen):
    body = {"model": qwen.name, "prompt": "a", "structured_outputs": {"choice": ["yes"]}, "ignore_eos": True}
    (choice,) = echo_server.post(TEXT, body | {"min_tokens": 9, "max_tokens": 20}).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("yes", "stop")
