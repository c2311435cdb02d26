"""Where images go in a rendered prompt."""

import re

import pytest

from mlxd.protocol.errors import RequestError
from mlxd.protocol.generation import Chat, Generation, Image, Message, Tool, ToolCall
from mlxd.worker.text.frontend import Frontend
from support import vision

SOURCES = [vision.encoded(vision.sample_image(seed)) for seed in range(5)]
TOOLS = (Tool("look", "Looks", {"type": "object", "properties": {}}),)
CALLS = Message(
    "assistant", tool_calls=(ToolCall("first0001", "look", "{}"), ToolCall("second002", "look", "{}"))
)


def message(role, number, **fields):
    """An image between two words that bear its number."""
    return Message(role, f"@{number}a@{number}b", images=(Image(SOURCES[number], at=3),), **fields)


def shown(frontend, *messages, **chat):
    """The prompt's numbered words and images, in order."""
    prepared = frontend.prepare(Generation(Chat(messages, **chat)), 30_000)
    numbers = {digest: SOURCES.index(image.source) for digest, image in prepared.by_digest.items()}
    text, start = "", 0
    for span in prepared.spans:
        text += frontend.detokenize(prepared.tokens[start : span.start]) + f"@{numbers[span.digest]}i"
        start = span.end
    return " ".join(re.findall(r"@(\d[abi])", text + frontend.detokenize(prepared.tokens[start:])))


def in_place(*numbers):
    return " ".join(f"{number}a {number}i {number}b" for number in numbers)


AGENT = (
    *(message("system", 0), message("user", 1), CALLS),
    *(message("tool", 3, tool_call_id="second002"), message("tool", 2, tool_call_id="first0001")),
    message("system", 4),
)


def test_images_follow_their_messages_when_those_are_joined_or_reordered(vision_model):
    frontend = Frontend(vision_model("mistral3"), vision.VOCABULARY)
    assert shown(frontend, *AGENT, tools=TOOLS) == in_place(0, 1, 2, 3, 4)


def test_images_keep_their_places_where_results_become_user_turns(vision_model):
    template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    frontend = Frontend(vision_model("smolvlm"), vision.VOCABULARY, chat_template=template)
    assert "tools_in_system" in frontend.format
    assert shown(frontend, *AGENT, tools=TOOLS) == in_place(0, 1, 2, 3, 4)
    assert shown(frontend, *AGENT[1:], tools=TOOLS) == in_place(1, 2, 3, 4)


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}",
    ],
    ids=["only strings", "only parts"],
)
def test_a_template_that_takes_one_form_of_content(vision_model, content):
    template = "{% for m in messages %}<|im_start|>" + content + "<|im_end|>{% endfor %}"
    frontend = Frontend(vision_model("smolvlm"), vision.VOCABULARY, chat_template=template)
    turns = (message("system", 0), message("user", 1), Message("assistant", "@2a"), Message("user", "@3a"))
    assert shown(frontend, *turns) == f"{in_place(0, 1)} 2a 3a"


def test_an_image_that_the_template_drops_is_refused(vision_model):
    template = "{{ messages[-1].content }}<|im_end|>"
    frontend = Frontend(vision_model("smolvlm"), vision.VOCABULARY, chat_template=template)
    with pytest.raises(RequestError, match="shows 1 of the 2 images"):
        shown(frontend, message("user", 0), Message("assistant", "Yes."), message("user", 1))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "qwen3.5") for name in ("qwen3.5", "qwen3.5-small", "qwen3.6")),
        *((name, "gemma4") for name in ("gemma4", "gemma4-2026-04", "gemma4-e2b-e4b")),
        *((name, "mistral3") for name in ("mistral-small3.2", "ministral3-reasoning")),
        ("gemma3", "gemma3"),
    ],
)
def test_real_templates(vision_model, real_templates, name, kind):
    template = "{% set bos_token = '' %}" + (real_templates / f"{name}.jinja").read_text(encoding="utf-8")
    frontend = Frontend(vision_model(kind), vision.VOCABULARY, chat_template=template)
    turns = (message("system", 0), message("user", 1), message("user", 2), Message("assistant", "Yes."))
    assert shown(frontend, *turns, message("user", 3)) == in_place(0, 1, 2, 3)
    if name != "gemma3":  # it has no tools
        # Gemma 4 puts a result's images after its text.
        assert (
            re.sub(r"\db ?", "", shown(frontend, *AGENT)).split()
            == re.sub(r"\db", "", in_place(0, 1, 2, 3, 4)).split()
        )
