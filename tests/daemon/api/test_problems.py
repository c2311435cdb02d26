"""A field that takes several kinds of value is blamed for what is really wrong with it."""

import pytest

from support.dialects import user

CHAT, TEXT, RESPONSES, OLLAMA = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/api/chat"


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"max_tokens": [5]}, "max_tokens: Input should be a valid integer or -1"),
        (CHAT, {"max_tokens": "many"}, "max_tokens: Input should be a valid integer or -1"),
        (CHAT, {"max_tokens": 0}, "max_tokens: Input should be greater than or equal to 1"),
        (CHAT, {"max_tokens": True}, "max_tokens: Input should be a number, not a boolean"),
        ("/v1/messages", {"max_tokens": {}}, "max_tokens: Input should be a valid integer or -1"),
        (CHAT, {"stop": 5}, "stop: Input should be a valid string or a valid list"),
        (CHAT, {"stop": "x" * 2_000}, "stop: String should have at most 1024 characters"),
        (CHAT, {"reasoning_effort": "off"}, "'xhigh', 'max' or 'none'"),
        (CHAT, {"tool_choice": "any"}, "Input should be 'auto', 'none', 'required' or an object"),
        (CHAT, {"tool_choice": {"type": "any"}}, "type: Input should be 'function' or 'allowed_tools'"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools: Field required"),
        (CHAT, {"messages": user([{"text": "Hi"}])}, "messages.0.content.0: Input should have a `type`"),
        (CHAT, {"logit_bias": {"x": "y"}}, "logit_bias.x.[key]: Input should be a valid integer"),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.tools: Field required"),
        (TEXT, {"prompt": ["a", None]}, "prompt.1: Input should be a valid string"),
        (TEXT, {"prompt": [1, 2, None]}, "prompt.2: Input should be a valid integer"),
        ("/v1/embeddings", {"input": ["a", "b", None]}, "input.2: Input should be a valid string"),
        (OLLAMA, {"think": 1.5}, "think: Input should be a valid boolean, 'minimal', 'low', "),
        (OLLAMA, {"format": "xml"}, "format: Input should be '', 'json' or an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(echo_server, qwen, path, fields, message):
    response = echo_server.post(path, {"model": qwen.name, "messages": user("Hi")} | fields)
    assert response.status == 400
    assert message in response.text
