"""The inputs that docs/api.md limits."""

import json
from typing import Any

from timed.models import corpus

from . import CHAT, CONTEXT, FULL, PROMPT, Case, chat

_TEXT, _RESPONSES, _MESSAGES = "/v1/completions", "/v1/responses", "/v1/messages"
_COUNT = "/v1/messages/count_tokens"


def _prose(size: int) -> str:
    """About this many bytes of JSON."""
    text = corpus().encode("ascii", "ignore").decode()
    return (text * (size // len(text) + 1))[: size * 94 // 100]


def _utf8(body: dict[str, Any]) -> bytes:
    return json.dumps({"model": "text"} | body, ensure_ascii=False, separators=(",", ":")).encode()


def _nested(depth: int) -> Any:
    return [_nested(depth - 1)] if depth else 0


def _objects(count: int) -> list[dict[int, int]]:
    return [dict.fromkeys(range(at, at + 10_000), 1) for at in range(0, count * 10_000, 10_000)]


def _turns(count: int, size: int = 4) -> list[dict[str, Any]]:
    return [
        {"role": ("assistant", "user")[(count - at) % 2], "content": f"{at}".ljust(size, "a")}
        for at in range(count)
    ]


def _tools(count: int, description: str = "") -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    functions = (
        {"name": f"{at}".rjust(256, "a"), "description": description, "parameters": parameters}
        for at in range(count)
    )
    return [{"type": "function", "function": function} for function in functions]


def _calls(count: int, arguments: str = "{}") -> list[dict[str, Any]]:
    function = {"name": "f", "arguments": arguments}
    calls = [{"id": f"{at}", "type": "function", "function": function} for at in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "a"} for call in calls[-9000:]]
    return [*_turns(1), {"role": "assistant", "tool_calls": calls}, *results]


def _stops() -> list[str]:
    return [f"{' a' * 510}{at:4}" for at in range(64)]


def _chat(name: str, fields: Any, **options: Any) -> Case:
    return Case(name, CHAT, lambda: _utf8(chat(**fields())), **options)


_BODIES = [
    _chat("a body ten times too large", lambda: {"content": "a" * 10 * FULL}),
    _chat("a full body of prose", lambda: {"content": _prose(FULL)}),
    _chat("a full body of prose and one emoji", lambda: {"content": _prose(FULL) + "🙂"}),
    _chat("the longest prompt, of one letter", lambda: {"content": "a" * PROMPT}),
    _chat("the longest prompt, of blanks", lambda: {"content": " " * PROMPT}),
    _chat("the longest prompt, of Chinese", lambda: {"content": "漢字" * (PROMPT // 6)}),
    _chat("a full body of Chinese", lambda: {"content": "漢字" * (FULL // 6)}),
    _chat("a full body of escapes", lambda: {"content": '"\n' * (FULL // 4)}),
    Case("a full body of half surrogates", CHAT, lambda: chat("\ud800" * (FULL // 6))),
    _chat(
        "the longest prompt, of control tokens in a reply",
        lambda: {"messages": [{"role": "assistant", "content": "<think>" * (PROMPT // 7)}, *_turns(1)]},
    ),
    _chat("100 levels, 1,000 times", lambda: {"chat_template_kwargs": {"a": [_nested(96)] * 1_000}}),
    Case("a million levels", CHAT, lambda: b'{"a":' + b"[" * 400_000 + b'{"a":' * 600_000),
    _chat("100,000 objects", lambda: {"chat_template_kwargs": {"a": [{"a": "b"}] * 99_990}}),
    _chat("ten million objects", lambda: {"chat_template_kwargs": {"a": [{}] * 10_000_000}}),
    _chat("100,000 arrays", lambda: {"chat_template_kwargs": {"a": [["ab"] * 20] * 99_990}}),
    _chat("2,200,000 strings", lambda: {"chat_template_kwargs": {"a": ["<t"] * 2_199_000}}),
    _chat("2,200,000 floats", lambda: {"chat_template_kwargs": {"a": [0.123456789] * 2_199_000}}),
    _chat("integers of 100 digits", lambda: {"chat_template_kwargs": {"a": [10**99] * 300_000}}),
    Case("an integer that fills the body", CHAT, lambda: b'{"a":%b}' % (b"9" * FULL)),
    Case("a float that fills the body", CHAT, lambda: b'{"a":0.%b}' % (b"9" * FULL)),
    _chat("eight clients with a full body", lambda: {"content": _prose(FULL)}, clients=8),
    _chat("49 objects of 10,000 keys", lambda: {"chat_template_kwargs": {"a": _objects(49)}}),
    _chat("10,000 keys in logit_bias", lambda: {"logit_bias": dict.fromkeys(range(10_000), 1)}),
    _chat("two million keys", lambda: {"logit_bias": dict.fromkeys(range(2_000_000), 1)}),
    _chat("200 objects of 10,000 keys", lambda: {"chat_template_kwargs": {"a": _objects(200)}}),
]
_CONVERSATIONS = [
    _chat("a prompt that fills the context", lambda: {"content": " the" * (CONTEXT - 99)}, must_answer=True),
    _chat("10,000 messages", lambda: {"messages": _turns(10_000)}, must_answer=True),
    _chat("10,000 messages in the longest prompt", lambda: {"messages": _turns(10_000, 700)}),
    _chat("90,000 messages", lambda: {"messages": _turns(90_000)}),
    Case("10,000 messages, Anthropic", _MESSAGES, lambda: chat(messages=_turns(10_000))),
    Case(
        "10,000 messages, Ollama",
        "/api/chat",
        lambda: chat(messages=_turns(10_000), options={"num_predict": 2}),
    ),
    Case("20,000 input items", _RESPONSES, lambda: {"input": _turns(20_000), "max_tokens": 2}),
    _chat("99,000 parts of a message", lambda: {"content": [{"type": "text", "text": "a"}] * 99_000}),
    _chat("45,000 calls in a message", lambda: {"messages": _calls(45_000)}),
    _chat(
        "a call with 2,600,000 arrays",
        lambda: {"messages": _calls(1, '{"a":[%s0]}' % ("[]," * 2_600_000))},
    ),
    _chat(
        "a call with 2,190,000 objects", lambda: {"messages": _calls(1, '{"a":[%s0]}' % ("{}," * 2_190_000))}
    ),
    _chat("1,024 tools with the longest names", lambda: {"tools": _tools(1024)}),
    _chat("1,024 tools in the longest prompt", lambda: {"tools": _tools(1024, _prose(7_000))}),
    _chat("10,240 tools", lambda: {"tools": _tools(10_240)}),
    Case(
        "a stored response with the most metadata",
        _RESPONSES,
        lambda: {"input": "Hi", "max_tokens": 2, "metadata": {f"{at:64}": "a" * 512 for at in range(16)}},
    ),
]
_REPLIES = [
    _chat(
        "128 choices with 20 logprobs",
        lambda: {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 100},
    ),
    _chat("128 choices with 64 stop strings", lambda: {"n": 128, "stop": _stops(), "max_tokens": 20}),
    _chat(
        "128 choices with 10,000 biases", lambda: {"n": 128, "logit_bias": dict.fromkeys(range(10_000), 1)}
    ),
    _chat(
        "a prediction that fills the body",
        lambda: {"prediction": {"type": "content", "content": _prose(FULL)}},
    ),
    Case("a prompt of 2,200,000 ids", _TEXT, lambda: {"prompt": [300] * 2_199_000}),
    Case(
        "a gap in the longest file",
        "/infill",
        lambda: {"input_prefix": _prose(PROMPT), "input_suffix": ""},
    ),
    Case(
        "a gap beside 99,000 files",
        "/infill",
        lambda: {
            "input_prefix": "a",
            "input_suffix": "",
            "n_predict": 2,
            "input_extra": [{"filename": "a", "text": "b"}] * 99_000,
        },
    ),
    Case(
        "a gap beside 2,048 files",
        "/infill",
        lambda: {
            "input_prefix": "a",
            "input_suffix": "",
            "n_predict": 2,
            "input_extra": [{"filename": f"{at}.py", "text": _prose(120)} for at in range(2048)],
        },
    ),
    Case(
        "an Ollama context of 2,200,000 ids",
        "/api/generate",
        lambda: {"prompt": "a", "context": [300] * 2_199_000},
    ),
]
_BATCHES = [
    Case(name, _TEXT, lambda fields=fields: fields() | {"max_tokens": 2}, "tight", leave_after=5)
    for name, fields in {
        "128 prompts of the most bytes": lambda: {"prompt": [_prose(PROMPT // 128)] * 128},
        "128 prompts of 17,000 ids": lambda: {"prompt": [[300] * 17_000] * 128},
        "128 different prompts of 17,000 ids": lambda: {"prompt": [[at] * 17_000 for at in range(128)]},
        "128 choices for a prompt of 17,000 ids": lambda: {"prompt": [300] * 17_000, "n": 128},
    }.items()
]
_TOKENS = [
    Case("tokenizing the longest prompt", "/tokenize", lambda: {"prompt": _prose(PROMPT)}),
    Case(
        "tokenizing the longest prompt, of digits", "/tokenize", lambda: {"prompt": "1 2\x7f" * (PROMPT // 4)}
    ),
    Case("counting the longest prompt, with one emoji", _COUNT, lambda: _utf8(chat(_prose(PROMPT) + "🙂"))),
    Case("counting the longest prompt, of one letter", _COUNT, lambda: chat("a" * PROMPT), leave_after=5),
    Case(
        "four clients who count the longest prompt, and leave",
        _COUNT,
        lambda: chat(_prose(PROMPT)),
        clients=4,
        leave_after=1,
    ),
    Case("detokenizing the most ids", "/detokenize", lambda: {"tokens": [9000] * 2**20}),
]
_RETRIEVAL = [
    Case(
        "2,048 texts to embed",
        "/v1/embeddings",
        lambda: {"input": [_prose(400)] * 2048},
        "embed",
        must_answer=True,
    ),
    Case(
        "2,048 texts to embed that fill the body",
        "/api/embed",
        lambda: {"input": [_prose(FULL // 2048)] * 2048},
        "embed",
    ),
    Case(
        "a text of 40 kB to embed",
        "/v1/embeddings",
        lambda: {"input": _prose(40_000)},
        "embed",
        must_answer=True,
    ),
    Case("a text to embed that fills the body", "/v1/embeddings", lambda: {"input": _prose(FULL)}, "embed"),
    Case(
        "a long query and a long text to rank",
        "/v1/rerank",
        lambda: {"query": _prose(FULL // 2), "documents": [_prose(FULL // 2)]},
        "rerank",
    ),
    Case("a dense text to embed", "/v1/embeddings", lambda: {"input": "1,2;" * 990_000}, "embed"),
    Case("2,048 dense texts to embed", "/v1/embeddings", lambda: {"input": ["1,2;" * 900] * 2048}, "embed"),
    Case("20,480 texts to embed", "/v1/embeddings", lambda: {"input": ["a"] * 20_480}, "embed"),
    Case("a full body of blanks to embed", "/api/embed", lambda: {"input": " " * FULL + "a"}, "embed"),
    Case(
        "2,048 lists of 1,024 ids to embed",
        "/v1/embeddings",
        lambda: {"input": [[300] * 1024] * 2048},
        "embed",
    ),
    Case("an embedder detokenizing the most ids", "/detokenize", lambda: {"tokens": [9] * 2**20}, "embed"),
    Case(
        "2,048 texts to rank that fill the body",
        "/v1/rerank",
        lambda: {
            "query": "a",
            "documents": [_prose(FULL // 2048)] * 2048,
            "truncate": True,
            "return_documents": True,
        },
        "rerank",
    ),
    Case(
        "a query that fills the body",
        "/v1/rerank",
        lambda: {"query": _prose(FULL - 99_000), "documents": ["a"] * 2048, "truncate": True},
        "rerank",
    ),
]
CASES = [*_BODIES, *_CONVERSATIONS, *_REPLIES, *_TOKENS, *_BATCHES, *_RETRIEVAL]
