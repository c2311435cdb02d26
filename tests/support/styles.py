"""Ways to write thoughts and calls: for each, a small chat template and how its model writes."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .checkpoint import FAMILIES, Family

_TEMPLATES = Path(__file__).parent / "templates"


def _dumps(value) -> str:
    return json.dumps(value, ensure_ascii=False)


def _unquoted(value) -> str:
    return value if isinstance(value, str) else _dumps(value)


def _gemma(value) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _dumps(value)


def _json_call(name, arguments) -> str:
    return f"<tool_call>\n{_dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def _xml_call(name, arguments) -> str:
    inner = "".join(f"<parameter={k}>\n{_unquoted(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def _glm_call(gap):
    def write(name, arguments):
        pairs = (
            f"<arg_key>{k}</arg_key>{gap}<arg_value>{_unquoted(v)}</arg_value>" for k, v in arguments.items()
        )
        return f"<tool_call>{name}{gap}{''.join(pair + gap for pair in pairs)}</tool_call>"

    return write


@dataclass(frozen=True)
class Style:
    family: Family
    template: str
    call: Callable[[str, dict], str]
    thought: str = ""  # with {} for its text, through to the start of the answer
    answer: str = "{}"
    between_calls: str = "\n"
    section: str = "{}"  # around all the calls of a reply
    spelt_closers: tuple[bytes, ...] = ()  # for a model that knows nothing to stumble on
    bare: bool = False  # calls can only start a message

    @property
    def end(self) -> str:
        return self.family.eos[0]

    def visible(self, text: str) -> str:
        """The text less the control tokens that no client is shown."""
        for marker in self.family.markers:
            text = text.replace(marker, "") if marker in self.family.special or marker[:2] == "<|" else text
        return text

    def calls(self, *calls) -> str:
        return self.section.replace("{}", self.between_calls.join(self.call(*call) for call in calls))


def _own(name: str) -> str:
    return (_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


_THINK = "<think>\n{}\n</think>\n\n"
GLM = Family(
    ("<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
    (*FAMILIES["qwen3"].plain, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ("<|endoftext|>",),
)
LLAMA = Family(
    (
        "<|begin_of_text|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|python_tag|>",
    ),
    (),
    ("<|eot_id|>",),
    "<|begin_of_text|>",
)
MISTRAL = Family(
    (
        *("<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[THINK]", "[/THINK]"),
        *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CONTENT]"),
        *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    ),
    (),
    ("</s>",),
    "<s>",
)
NO_MARKERS = Family(FAMILIES["qwen3"].special, (), ("<|im_end|>",))

_CHATML = FAMILIES["qwen3"].special
_INKLING = (
    *(f"<|message_{role}|>" for role in ("system", "user", "tool", "model")),
    "<|end_message|>",
    *(
        f"<|content_{kind}|>"
        for kind in ("thinking", "text", "xml", "invoke_tool_json", "model_end_sampling")
    ),
)
_THINK_TAGS = ("<think>", "</think>")


def _template(
    calls,
    *,
    turn="<|im_start|>{{ m.role }}\n@<|im_end|>\n",
    own_turn=None,
    prompt="<|im_start|>assistant\n",
    thought="",
    answer="@",
    lead="",
    tools="",
):
    """In each part, "@" stands for what it holds. `lead` comes between text and calls."""
    text = answer.replace("@", "{{ m.content }}")
    reply = (
        "{% if m.reasoning_content %}" + thought.replace("@", "{{ m.reasoning_content }}") + "{% endif %}"
        "{% if m.content or not m.tool_calls %}" + text + "{% endif %}"
        "{% if m.tool_calls %}{% if m.content %}" + lead + "{% endif %}"
        "{% set calls = m.tool_calls | map(attribute='function') | list %}" + calls + "{% endif %}"
    )
    source = (
        "{% if tools %}Tools: {{ tools | tojson }}" + tools + "{% endif %}"
        "{% for m in messages %}{% if m.role == 'assistant' %}" + (own_turn or turn).replace("@", reply)
        + "{% else %}" + turn.replace("@", "{{ m.content }}") + "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    )  # fmt: skip
    return source.replace("\n", "{{ '\\n' }}")  # Jinja would trim those after a block


def _each(call, between=""):
    return "{% for c in calls %}" + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"


def _members(member, between=""):
    loop = "{% for k, v in c.arguments.items() %}{% set text = v if v is string else v | tojson %}"
    return loop + member + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"


_ENVELOPE = """{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}"""
_MISTRAL_TURNS = {"turn": "[INST]@[/INST]", "own_turn": "@</s>", "prompt": ""}


def _glm_template(gap, thought, prompt):
    member = "<arg_key>{{ k }}</arg_key>" + gap + "<arg_value>{{ text }}</arg_value>" + gap
    calls = _each("<tool_call>{{ c.name }}" + gap + _members(member) + "</tool_call>", gap)
    turn = "<|{{ 'observation' if m.role == 'tool' else m.role }}|>@"
    return _template(calls, turn=turn, prompt="<|assistant|>" + prompt, thought=thought, lead=gap) + (
        "{# <|user|><|observation|> #}"
    )


def _typed_call(name, arguments):
    members = (
        f'<｜ML｜arg name="{k}" string="{_dumps(isinstance(v, str))}">{_unquoted(v)}</｜ML｜arg>\n'
        for k, v in arguments.items()
    )
    return f'<｜ML｜invoke name="{name}">\n{"".join(members)}</｜ML｜invoke>'


def _nested(value):
    if not isinstance(value, dict | list):
        return _unquoted(value)
    pairs = value.items() if isinstance(value, dict) else (("item", item) for item in value)
    return "".join(f"<|ns|><{key}>{_nested(item)}<|ns|></{key}>" for key, item in pairs)


_NESTED_MACRO = (
    "{% macro write(value) %}{% if value is mapping %}"
    "{% for k, v in value.items() %}<|ns|><{{ k }}>{{ write(v) }}<|ns|></{{ k }}>{% endfor %}"
    "{% elif value is string %}{{ value }}{% elif value is sequence %}"
    "{% for v in value %}<|ns|><item>{{ write(v) }}<|ns|></item>{% endfor %}"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)


def _cdata_call(name, arguments):
    def value(v):
        return f"<![CDATA[{v}]]>" if isinstance(v, str) and "<" in v else _unquoted(v)

    members = "".join(f'<param name="{k}">{value(v)}</param>' for k, v in arguments.items())
    return f'<function name="{name}">{members}</function>'


def _compound(text):
    """Spells each (tag) with two markers."""
    tag = r"\((/?)((?:say|plan|calls?|arg|turn)\b[^()]*)\)"
    return re.sub(tag, lambda m: f"{'<|close|>' if m[1] else '<|open|>'}{m[2]}<|sep|>", text)


def _compound_call(name, arguments):
    members = (
        _compound(f'(arg key="{k}" type="{"text" if isinstance(v, str) else "json"}")')
        + _unquoted(v)
        + _compound("(/arg)")
        for k, v in arguments.items()
    )
    return _compound(f'(call tool="{name}" n="1")') + "".join(members) + _compound("(/call)")


STYLES = {
    "qwen3": Style(FAMILIES["qwen3"], _own("qwen3"), _json_call, _THINK),
    "qwen3-spelt": Style(NO_MARKERS, _own("qwen3"), _json_call, _THINK),
    "qwen3.6": Style(FAMILIES["qwen3"], _own("qwen3.6"), _xml_call, "{}\n</think>\n\n"),
    "qwen3.6-spelt": Style(NO_MARKERS, _own("qwen3.6"), _xml_call, "{}\n</think>\n\n"),
    "glm4.5": Style(
        GLM, _glm_template("\n", "\n<think>@</think>\n", ""), _glm_call("\n"), "\n<think>{}</think>\n"
    ),
    "glm4.7": Style(
        GLM, _glm_template("", "<think>@</think>", "<think>"), _glm_call(""), "{}</think>", between_calls=""
    ),
    "gemma4": Style(
        FAMILIES["gemma4"],
        _own("gemma4"),
        lambda name, arguments: f"<|tool_call>call:{name}{_gemma(arguments)}<tool_call|>",
        "<|channel>thought\n{}\n<channel|>",
        between_calls="",
    ),
    "harmony": Style(
        FAMILIES["harmony"],
        _own("harmony"),
        lambda name, arguments: (
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_dumps(arguments)}"
        ),
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
        "<|end|><|start|>assistant",
        bare=True,
    ),
    "llama": Style(
        LLAMA,
        _template(
            "{% set c = calls[0] %}" + _ENVELOPE.replace('"arguments"', '"parameters"'),
            turn="<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n@<|eot_id|>",
            prompt="<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        lambda name, arguments: _dumps({"name": name, "parameters": arguments}),
        between_calls="; ",
        bare=True,
    ),
    "mistral": Style(
        MISTRAL,
        _template(
            _each(
                "[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ m.tool_calls[loop.index0].id }}"
                "[ARGS]{{ c.arguments | tojson }}"
            ),
            **_MISTRAL_TURNS,
        ),
        lambda name, arguments: f"[TOOL_CALLS]{name}[CALL_ID]abcdefgh0[ARGS]{_dumps(arguments)}",
        between_calls="",
    ),
    "ministral": Style(
        MISTRAL,
        _template(
            _each("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"),
            thought="[THINK]@[/THINK]",
            **_MISTRAL_TURNS,
        ),
        lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{_dumps(arguments)}",
        "[THINK]{}[/THINK]",
        between_calls="",
    ),
    "mistral-list": Style(
        MISTRAL,
        _template("[TOOL_CALLS][" + _each(_ENVELOPE, ", ") + "]", **_MISTRAL_TURNS),
        lambda name, arguments: _dumps({"name": name, "arguments": arguments}),
        between_calls=", ",
        section="[TOOL_CALLS][{}]",
    ),
    "python": Style(
        Family((*_CHATML, "<|calls|>", "<|/calls|>"), (), ("<|im_end|>",)),
        _template(
            "<|calls|>["
            + _each("{{ c.name }}(" + _members("{{ k }}={{ v | pprint }}", ", ") + ")", ", ")
            + "]<|/calls|>"
        ),
        lambda name, arguments: f"{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})",
        between_calls=", ",
        section="<|calls|>[{}]<|/calls|>",
        spelt_closers=(b"'", b")"),
    ),
    "numbered": Style(
        Family(_CHATML, ("<|calls|>", "<|call|>", "<|args|>", "<|/call|>", "<|/calls|>"), ("<|im_end|>",)),
        _template(
            "<|calls|>"
            + _each(
                "<|call|>functions.{{ c.name }}:{{ loop.index0 }}<|args|>{{ c.arguments | tojson }}<|/call|>"
            )
            + "<|/calls|>"
        ),
        lambda name, arguments: f"<|call|>functions.{name}:0<|args|>{_dumps(arguments)}<|/call|>",
        between_calls="",
        section="<|calls|>{}<|/calls|>",
    ),
    "typed-tags": Style(
        Family(_CHATML, (*_THINK_TAGS, "｜ML｜"), ("<|im_end|>",)),
        _template(
            "<｜ML｜calls>\n"
            + _each(
                '<｜ML｜invoke name="{{ c.name }}">\n'
                + _members(
                    '<｜ML｜arg name="{{ k }}" string="{{ (v is string) | tojson }}">{{ text }}</｜ML｜arg>\n'
                )
                + "</｜ML｜invoke>\n"
            )
            + "</｜ML｜calls>",
            thought="<think>@</think>",
            prompt="<|im_start|>assistant\n<think>",
            lead="\n\n",
        ),
        _typed_call,
        "{}</think>",
        section="<｜ML｜calls>\n{}\n</｜ML｜calls>",
        spelt_closers=(b"</", b"<"),
    ),
    "nested-tags": Style(
        Family(_CHATML, ("<|ns|>",), ("<|im_end|>",)),
        _NESTED_MACRO
        + _template(
            "<|ns|><calls>\n"
            + _each('<|ns|><invoke name="{{ c.name }}">{{ write(c.arguments) }}<|ns|></invoke>\n')
            + "<|ns|></calls>"
        ),
        lambda name, arguments: f'<|ns|><invoke name="{name}">{_nested(arguments)}<|ns|></invoke>',
        section="<|ns|><calls>\n{}\n<|ns|></calls>",
    ),
    "cdata": Style(
        NO_MARKERS,
        _template(
            _each(
                '<function name="{{ c.name }}">'
                + _members(
                    '<param name="{{ k }}">'
                    """{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else text }}</param>"""
                )
                + "</function>",
                "\n",
            ),
            lead="\n",
        ),
        _cdata_call,
        spelt_closers=(b"</param>",),
    ),
    "wrapped": Style(
        Family(
            _CHATML, ("<|plan|>", "<|/plan|>", "<|say|>", "<|/say|>", "<|act|>", "<|/act|>"), ("<|im_end|>",)
        ),
        _template(
            "<|act|>[\n"
            + _each(
                '{"n": "{{ loop.index0 }}", "tool": "{{ c.name }}", "input": {{ c.arguments | tojson }}}',
                ",\n",
            )
            + "\n]<|/act|>",
            thought="<|plan|>@<|/plan|>",
            answer="<|say|>@<|/say|>",
            prompt="<|im_start|>assistant\n<|plan|>",
        ),
        lambda name, arguments: _dumps({"n": "0", "tool": name, "input": arguments}),
        "{}<|/plan|>",
        "<|say|>{}<|/say|>",
        between_calls=", ",
        section="<|act|>[{}]<|/act|>",
    ),
    "messages": Style(
        Family(("<|eot|>", "<|eom|>", "<|start|>", "<|body|>"), (), ("<|eot|>",)),
        _template(
            _each(" to={{ c.name }}<|body|>{{ c.arguments | tojson }}", "<|eom|><|start|>assistant"),
            turn="<|start|>{{ m.role }}<|body|>@<|eot|>",
            own_turn="<|start|>assistant@<|eot|>",
            prompt="<|start|>assistant",
            thought=" to=self<|body|>@<|eom|><|start|>assistant",
            answer=" to=user<|body|>@",
            lead="<|eom|><|start|>assistant",
        ),
        lambda name, arguments: f" to={name}<|body|>{_dumps(arguments)}",
        " to=self<|body|>{}<|eom|><|start|>assistant",
        " to=user<|body|>{}",
        between_calls="<|eom|><|start|>assistant",
        bare=True,
    ),
    "compound-tags": Style(
        Family(("<|eot|>", "<|open|>", "<|close|>", "<|sep|>"), (), ("<|eot|>",)),
        _compound(
            _template(
                "{% if not m.content %}(say)(/say){% endif %}(calls)"
                + _each(
                    '(call tool="{{ c.name }}" n="{{ loop.index }}")'
                    + _members(
                        """(arg key="{{ k }}" type="{{ 'text' if v == text else 'json' }}"){{ text }}(/arg)"""
                    )
                    + "(/call)"
                )
                + "(/calls)",
                turn='(turn role="{{ m.role }}")@(/turn)<|eot|>',
                prompt='(turn role="assistant"){% if thinking is false %}(say){% else %}(plan){% endif %}',
                thought="(plan)@(/plan)",
                answer="(say)@(/say)",
            )
        ),
        _compound_call,
        _compound("{}(/plan)"),
        _compound("(say){}(/say)(/turn)"),
        between_calls="",
        section=_compound("(say)(/say)(calls){}(/calls)"),
    ),
    "named-twice": Style(
        Family(
            ("<|eot|>", "<|eom|>", "<|user|>", "<|model|>", "<|plan|>", "<|say|>", "<|call|>"),
            (),
            ("<|eot|>",),
        ),
        _template(
            _each("{{ c.name }}<|call|>" + _ENVELOPE + "<|eom|>", "<|model|>"),
            turn="<|user|><|say|>@<|eom|>",
            own_turn="<|model|>@<|eot|>",
            prompt="<|model|>",
            thought="<|plan|>@<|eom|><|model|>",
            answer="<|say|>@<|eom|>",
            lead="<|model|>",
        ),
        lambda name, arguments: f"{name}<|call|>{_dumps({'name': name, 'arguments': arguments})}<|eom|>",
        "<|plan|>{}<|eom|><|model|>",
        "<|say|>{}<|eom|>",
        between_calls="<|model|>",
        bare=True,
    ),
    "inkling": Style(
        Family(_INKLING, (), _INKLING[-1:]),
        _own("inkling"),
        lambda name, arguments: (
            f"<|content_invoke_tool_json|>{_dumps({'name': name, 'args': arguments})}<|end_message|>"
        ),
        "<|content_thinking|>{}<|end_message|><|message_model|>",
        "<|content_text|>{}<|end_message|>",
        between_calls="<|message_model|>",
        bare=True,
    ),
    # This template drops earlier thoughts and calls. It only asks for them.
    "instructed": Style(
        FAMILIES["qwen3"],
        _template(
            "",
            prompt="<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}",
            tools=' Reply with\n<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>',
        ),
        _json_call,
        "<think>\n{}\n</think>\n",
    ),
}
THINKERS = [name for name, style in STYLES.items() if style.thought]
