"""Conversations through the chat templates of real models."""

import json
from dataclasses import dataclass
from typing import get_args

import pytest
from transformers import PreTrainedTokenizerFast

from mlxd.protocol.generation import Chat, Effort, Generation, Message, Thinking, Tool, ToolCall
from mlxd.worker.text.frontend import Frontend
from support.checkpoint import FAMILIES, Family
from support.formats import WIDTH, tokenize, write_family
from support.styles import GLM, LLAMA, MISTRAL

R1 = Family(
    ("<｜end▁of▁sentence｜>", "<｜begin▁of▁sentence｜>"),
    ("<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "<tool_call>"),
    ("<｜end▁of▁sentence｜>",),
    "<｜begin▁of▁sentence｜>",
)
GEMMA_3 = Family(("<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"), (), ("<eos>",), "<bos>")
FAMILY_BY_PREFIX = {
    "deepseek": R1,
    "gemma3": GEMMA_3,
    "gemma4": FAMILIES["gemma4"],
    "glm": GLM,
    "llama": LLAMA,
    "gpt-oss": FAMILIES["harmony"],
    "mi": MISTRAL,
    "qwen": FAMILIES["qwen3"],
}
WITH_TOOLS = [
    *(
        "gemma4",
        "gemma4-2026-04",
        "gemma4-e2b-e4b",
        "glm4.5",
        "glm4.7-flash",
        "gpt-oss",
        "llama3.1",
        "llama3.2",
    ),
    *("ministral3-reasoning", "mistral-small3.2", "qwen3", "qwen3-coder", "qwen3-instruct-2507", "qwen3.5"),
    *("qwen3.5-small", "qwen3.6"),
]
ALL = [*WITH_TOOLS, "deepseek-r1-distill-qwen", "gemma3"]
NO_THINKING = {"gemma3", "llama3.1", "llama3.2", "mistral-small3.2", "qwen3-coder", "qwen3-instruct-2507"}

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = (Tool("weather", "Forecast", PARAMETERS),)
SYSTEM, USER, ANSWER = Message("system", "@system"), Message("user", "@user"), Message("assistant", "@answer")
CALLS = Message(
    "assistant",
    "@remark",
    "@thought",
    (ToolCall("call_1", "weather", '{"city": "@oslo"}'), ToolCall("", "weather", '{"city": "@rome"}')),
)
RESULTS = (Message("tool", "@warm", tool_call_id=""), Message("tool", "@cold", tool_call_id="call_1"))


@dataclass
class Model:
    frontend: Frontend
    reference: PreTrainedTokenizerFast
    family: Family

    def prepare(self, *messages, thinking=Thinking(), **chat):  # noqa: B008
        return self.frontend.prepare(Generation(Chat(messages, **chat), thinking=thinking), 100_000)

    def text(self, *messages, **chat):
        return self.frontend.detokenize(self.prepare(*messages, **chat).tokens)


@pytest.fixture(scope="module")
def models():
    return {}


@pytest.fixture
def model(name, models, real_templates, tmp_path):
    if name not in models:
        family = next(family for prefix, family in FAMILY_BY_PREFIX.items() if name.startswith(prefix))
        folder = write_family(
            tmp_path, family, (real_templates / f"{name}.jinja").read_text(encoding="utf-8")
        )
        models[name] = Model(Frontend(folder, WIDTH), PreTrainedTokenizerFast.from_pretrained(folder), family)
    return models[name]


def in_order(text, *words):
    places = [text.find(word) for word in words]
    return min(places) >= 0 and places == sorted(places) and all(text.count(word) == 1 for word in words)


@pytest.mark.parametrize("name", ALL)
def test_the_family_is_told_from_the_template(name, model):
    assert ("tools_in_system" not in model.frontend.format) == (name in WITH_TOOLS)
    assert model.frontend.supports_thinking == (name not in NO_THINKING)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("kwargs", [{}, {"enable_thinking": True}])
def test_ordinary_prompts_have_the_ids_of_transformers(name, model, kwargs):
    messages = [SYSTEM, Message("user", " a < b \ufdd0 é\n"), Message("assistant", "[1] <"), USER]
    plain = [{"role": message.role, "content": message.content} for message in messages]
    expected = model.reference.apply_chat_template(
        plain, add_generation_prompt=True, return_dict=False, **kwargs
    )
    assert model.prepare(*messages, template_kwargs=kwargs).tokens == expected


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_tool_turn_has_the_ids_of_transformers(name, model):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    plain = [
        {"role": "user", "content": "@user"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "abcdefgh0", "function": function}]},
        {"role": "tool", "content": "Cold", "tool_call_id": "abcdefgh0"},
    ]
    described = {"name": "weather", "description": "Forecast", "parameters": PARAMETERS}
    tools = [{"type": "function", "function": described}]
    expected = model.reference.apply_chat_template(
        plain, tools, add_generation_prompt=True, return_dict=False
    )
    call = Message("assistant", tool_calls=(ToolCall("abcdefgh0", "weather", '{"city":"Oslo"}'),))
    assert (
        model.prepare(USER, call, Message("tool", "Cold", tool_call_id="abcdefgh0"), tools=TOOLS).tokens
        == expected
    )


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_nothing_of_a_tool_loop_is_lost(name, model):
    text = model.text(SYSTEM, USER, CALLS, RESULTS[0], Message("system", "@late"), RESULTS[1], tools=TOOLS)
    assert in_order(text, "@system", "@user", "@remark", "@oslo", "@cold", "@warm", "@late"), text
    assert in_order(text, "@oslo", "@rome", "@warm")
    assert name in NO_THINKING or in_order(text, "@user", "@thought", "@remark")
    text = model.text(
        USER, CALLS, *RESULTS, Message("user", "@next"), ANSWER, Message("user", "@last"), tools=TOOLS
    )
    assert in_order(text, "@user", "@remark", "@oslo", "@cold", "@warm", "@next", "@answer", "@last"), text


@pytest.mark.parametrize("name", ["deepseek-r1-distill-qwen", "gemma3"])
def test_a_template_that_ignores_tools_holds_a_tool_loop(name, model):
    text = model.text(SYSTEM, USER, CALLS, *RESULTS, tools=TOOLS)
    assert in_order(text, "Forecast", "@system", "@user", "@remark", "@oslo", "@rome", "@cold", "@warm")


@pytest.mark.parametrize("name", ALL)
def test_roles_in_any_order_stay_in_place(name, model):
    roles = [
        "system",
        "system",
        "assistant",
        "user",
        "user",
        "system",
        "assistant",
        "assistant",
        "system",
        "user",
    ]
    messages = [Message(role, f"@{index}") for index, role in enumerate(roles)]
    assert in_order(model.text(*messages), *(message.content for message in messages))


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_schemas_as_mcp_servers_write_them_render(name, model):
    properties = {
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "either": {"oneOf": [{"type": "string"}, {"$ref": "#/$defs/x"}], "default": None},
        "items": {"type": ["array", "null"]},
        "list": {"type": "array"},
        "any": True,
        "map": {"type": "object", "additionalProperties": False},
    }
    tools = (Tool("@tool", "", {"type": "object", "properties": properties}), Tool("@bare"))
    assert in_order(model.text(USER, tools=tools), "@tool", "@bare")


@pytest.mark.parametrize("name", ALL)
def test_no_text_of_a_request_becomes_a_control_token(name, model):
    controls = set(model.reference.convert_tokens_to_ids(list(model.family.markers)))

    def control_tokens(text, keys):
        call = ToolCall("1", "f" + text, json.dumps(dict.fromkeys(keys, text)))
        messages = [Message("system", text), Message("user", text), Message("assistant", text, text)]
        messages += [Message("user", text)]
        tools = ()
        if name in WITH_TOOLS:
            messages += [Message("assistant", text, text, (call,)), Message("tool", text, tool_call_id="1")]
            spec = {"type": "string", "description": text} | dict.fromkeys(keys, "x")
            tools = (Tool("f" + text, text, {"type": "object", "properties": {text: spec}}),)
        kwargs = {"model_identity": text, "date_string": text}
        return [
            t for t in model.prepare(*messages, tools=tools, template_kwargs=kwargs).tokens if t in controls
        ]

    insides = [marker[1:-1] for marker in model.family.markers]
    harmless = [f"key{index}" for index in range(len(insides))]
    assert control_tokens("x" + "".join(model.family.markers), insides) == control_tokens("x", harmless)


@pytest.mark.parametrize("name", ALL)
def test_a_raw_reply_renders_like_a_parsed_one(name, model):
    raw, parsed = Message("assistant", "<think>\nHm.\n</think>\n\nHi"), Message("assistant", "Hi", "Hm.")
    keep = {"preserve_thinking": True, "clear_thinking": False}
    texts = [model.text(USER, reply, USER, template_kwargs=keep) for reply in (raw, parsed)]
    assert texts[0] == texts[1] or name in NO_THINKING


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("enabled", [True, False])
def test_later_prompts_share_the_boundaries(name, model, enabled):
    request = {
        "thinking": Thinking(enabled),
        "tools": TOOLS if name in WITH_TOOLS and name != "mistral-small3.2" else (),
    }
    first = model.prepare(SYSTEM, USER, **request)
    preamble, history = first.boundaries
    other = model.prepare(SYSTEM, Message("user", "Other"), **request)
    following = model.prepare(SYSTEM, USER, Message("assistant", "\nHi", "Hm."), USER, **request)
    assert other.tokens[:preamble] == first.tokens[:preamble]
    assert model.frontend.detokenize(first.tokens[preamble:]).startswith("@user")
    assert following.tokens[:history] == first.tokens[:history] and len(first.tokens) - history < 24


@pytest.mark.parametrize("name", ALL)
def test_a_prefill_ends_the_prompt(name, model):
    assert model.text(USER, Message("assistant", "It is "), continue_last=True).endswith("It is ")
    if name not in NO_THINKING:
        prepared = model.prepare(USER, Message("assistant", reasoning="Let me"), continue_last=True)
        assert model.frontend.detokenize(prepared.tokens).endswith("Let me")
        (piece,) = prepared.new_reply().push(*model.frontend.encode_text("1"))
        assert piece.channel.name == "REASONING"


@pytest.mark.parametrize(
    ("name", "thinking", "expected"),
    [
        ("gpt-oss", Thinking(effort="xhigh"), "Reasoning: high"),
        ("gpt-oss", Thinking(False), "Reasoning: low"),
        ("gemma4", Thinking(True, effort="low"), "<|think|>"),
        ("qwen3.5-small", Thinking(), "</think>"),
        ("glm4.5", Thinking(False), "/nothink"),
        ("ministral3-reasoning", Thinking(True), "[THINK]"),
    ],
)
def test_thinking_is_asked_for_in_the_templates_terms(name, model, thinking, expected):
    assert expected in model.text(SYSTEM, USER, thinking=thinking)


@pytest.mark.parametrize("name", ["gpt-oss", "llama3.2", "mistral-small3.2"])
def test_the_date_is_the_requests(name, model):
    assert "2001" in model.text(USER, date=1e9)


@pytest.mark.parametrize("name", ALL)
def test_a_system_message_alone_is_not_lost(name, model):
    assert "@system" in model.text(SYSTEM)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_fields_of_a_referenced_type_are_shown(name, model):
    node = {"type": "object", "properties": {"@field": {"type": "string"}, "next": {"$ref": "#/$defs/node"}}}
    properties = {
        "first": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
        "draft_3": {"type": "object", "required": True, "description": 5},
    }
    tool = Tool("f", "", {"type": "object", "properties": properties, "$defs": {"node": node}})
    assert model.text(USER, tools=(tool,)).count("@field") == 1


# Their templates never show the model a tool.
TOOLS_IGNORED = {"deepseek-ai-DeepSeek-V3.1", "microsoft-Phi-4-mini-instruct"}


def test_further_families_take_tools_and_every_effort(real_templates, tmp_path):
    paths = sorted((real_templates / "more").glob("*.jinja"))
    if not paths:
        pytest.skip("MLXD_TEST_TEMPLATES has no folder named more")
    family = Family(
        ("<|im_end|>", "<bos>", "<|tool_call_start|>", "<|tool_call_end|>"), (), ("<|im_end|>",), "<bos>"
    )
    for path in paths:
        frontend = Frontend(write_family(tmp_path, family, path.read_text(encoding="utf-8")), WIDTH)
        for effort in get_args(Effort):
            assert tokenize(frontend, Chat((USER,)), Thinking(True, effort))
        assert ("tools_in_system" in frontend.format) == (path.stem in TOOLS_IGNORED), path.stem
        text = frontend.detokenize(tokenize(frontend, Chat((USER, CALLS, *RESULTS), TOOLS)))
        assert in_order(text, "@user", "@remark", "@oslo", "@cold", "@warm"), (path.stem, text)
        awkward = (Tool("@bare"), Tool("@null", "", {"properties": {"x": {"type": ["string", "null"]}}}))
        text = frontend.detokenize(tokenize(frontend, Chat((USER,), awkward)))
        assert "@bare" in text and "@null" in text, path.stem
