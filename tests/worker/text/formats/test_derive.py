"""A format is read from what its template renders, whatever its markers are called."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxd.protocol.generation import Chat, Constraint, Message, Thinking, Tool, ToolCall
from mlxd.worker.text.frontend import Frontend
from support.checkpoint import FAMILIES, Family
from support.formats import WIDTH, Player, tokenize, write_family
from support.grammars import closed, obeys
from support.styles import STYLES

USER = Message("user", "Hi")
CALL = ("weather", {"city": "Oslo", "days": 2})
TOOLS = (Tool("weather", "", closed(city={"type": "string"}, days={"type": "integer"})),)
LOOP = (
    USER,
    Message("assistant", "@remark", tool_calls=(ToolCall("1", "weather", '{"city": "@city"}'),)),
    Message("tool", "@result", tool_call_id="1"),
)
# The words in the markers of the styles.
WORDS = re.compile(
    r"(?<=[<|/\[｜])(think|THINK|tool_call|TOOL_CALLS|ARGS|function|parameter|param|arg_key|arg_value|arg|channel"
    r"|message|im_start|im_end|calls|call|args|invoke|plan|say|act|body|eom|start|end|turn|ns)(?=[>|\]= ])"
)


def prompt(frontend, *messages, thinking=Thinking(), **chat):  # noqa: B008
    return frontend.detokenize(tokenize(frontend, Chat(messages, **chat), thinking))


def frontend_for(folder, template):
    return Frontend(write_family(folder, FAMILIES["qwen3"], template), WIDTH)


@pytest.mark.parametrize("name", STYLES)
@settings(max_examples=2)
@given(random=st.randoms(use_true_random=True))
def test_renamed_markers_are_found_again(tmp_path_factory, name, random):
    names = {}

    def renamed(text):
        def new_name(word):
            letters = "".join(random.choices("bcdfghjklmnpqrstvwxz", k=random.randint(4, 9)))
            return names.setdefault(word[0], letters.upper() if word[0].isupper() else letters)

        return WORDS.sub(new_name, text)

    style = STYLES[name]
    family = style.family
    groups = (tuple(map(renamed, group)) for group in (family.special, family.plain, family.eos))
    player = Player(
        replace(style, family=Family(*groups, family.bos), template=renamed(style.template)),
        tmp_path_factory.mktemp("renamed"),
    )
    thought, reasoning = style.thought.format("Hm."), "Hm." * bool(style.thought)
    outcome = player.play(renamed(thought + style.answer.format("Yes.") + style.end), tools=TOOLS)
    assert (outcome.reasoning, outcome.content, outcome.finish) == (reasoning, "Yes.", "stop")
    script = renamed(thought + style.calls(CALL).replace(" <|constrain|>", " ") + style.end)
    outcome = obeys(player, script, tools=TOOLS, tool_choice="required")
    assert (outcome.reasoning, outcome.content, outcome.calls) == (reasoning, "", [CALL])


@pytest.mark.parametrize("brackets", ["«»", "[]", ("<<", ">>"), ("[[", "]]")])
def test_tags_may_have_other_brackets(tmp_path, brackets):
    def rebracketed(text):
        return re.sub(r"<(/?\w[^<>]*)>", lambda tag: tag[1].join(brackets), text)

    style = STYLES["qwen3.6-spelt"]
    player = Player(replace(style, template=rebracketed(style.template)), tmp_path)
    outcome = player.play(
        rebracketed(style.thought.format("Hm.") + style.calls(CALL)) + "Ok" + style.end, tools=TOOLS
    )
    assert (outcome.reasoning, outcome.calls, outcome.content) == ("Hm.", [CALL], "Ok")


@pytest.mark.parametrize("name", STYLES)
def test_a_tool_loop_reaches_the_model(player, name):
    text = prompt(player(name).frontend, *LOOP, tools=TOOLS)
    assert re.search("(?s)@remark.*weather.*@city.*@result", text), text


def test_a_dropped_call_is_written_as_the_model_wrote_it(player):
    written = STYLES["instructed"].call("weather", {"city": "@city"})
    assert f"@remark\n{written}<|im_end|>" in prompt(player("instructed").frontend, *LOOP, tools=TOOLS)


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ("{{ c.name }} takes {{ c.arguments.values() | join(' and ') }}", "unknown layout"),
        ("<go>{{ c.name }}<with>{{ c.arguments | tojson | replace('true', 'yes') }}</go>", "read back"),
    ],
)
def test_calls_that_cannot_be_read_back_give_way_to_the_common_format(tmp_path, calls, cause):
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}"
        "{% for c in m.tool_calls | map(attribute='function') %}"
        + calls
        + "{% endfor %}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant ' if add_generation_prompt }}"
    )
    frontend = frontend_for(tmp_path, template)
    assert cause in frontend.format["tools_in_system"]
    text = prompt(frontend, *LOOP, tools=TOOLS)
    assert text.count('"parameters"') == 1 and "<go>" not in text and " takes " not in text
    assert '@remark\n<tool_call>\n{"name": "weather", "arguments": {"city": "@city"}}\n</tool_call>' in text


@pytest.mark.parametrize("style", ["qwen3", "gemma4"])  # `<tool_call>` is a token, or is spelt out
@pytest.mark.parametrize(
    "refusal", ["", "{{ raise_exception('no') if m.role not in ('user', 'assistant') }}"]
)
def test_a_template_without_tools_takes_them_in_the_common_format(tmp_path, style, refusal):
    end = STYLES[style].end
    template = "{% for m in messages %}" + refusal + "{{ m.role }}: {{ m.content }}" + end + "{% endfor %}"
    player = Player(replace(STYLES[style], template=template), tmp_path)
    first, second = (prompt(player.frontend, *messages, tools=TOOLS) for messages in (LOOP[:1], LOOP))
    assert second.startswith(first) and re.search('(?s)"days".*<tool_call>.*Hi', first)
    assert f"</tool_call>{end}user: The tool weather returned:\n@result\n" in second
    assert prompt(player.frontend, USER) == f"user: Hi{end}"

    script = STYLES["qwen3"].calls(CALL, CALL) + end
    assert player.play("Look.\n" + script, tools=TOOLS).calls == [CALL, CALL]
    assert obeys(player, script, tools=TOOLS, tool_choice="required").calls == [CALL, CALL]
    assert player.babble(1, tools=TOOLS, tool_choice="required").calls[0][0] == "weather"
    assert player.play("Hello." + end, tools=TOOLS).content == "Hello."


@pytest.mark.parametrize("name", STYLES)
def test_a_result_without_a_call_reaches_the_model(player, name):
    assert "@result" in prompt(player(name).frontend, USER, Message("assistant", "Yes."), LOOP[2])


@pytest.mark.parametrize(
    ("lines", "levels"),
    [
        (
            "{% if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}"
            "{{ raise_exception('no') }}{% endif %}[{{ reasoning_effort }}]",
            "low low medium xhigh xhigh xhigh",
        ),
        ("[{{ 'high' if thinking_level == 'high' else 'max' }}]", "high high high high max max"),
        ("[{{ reasoning_strength }}]", "low low medium high high high"),
    ],
)
def test_an_effort_becomes_the_nearest_level_of_the_template(tmp_path, lines, levels):
    frontend = frontend_for(tmp_path, lines + STYLES["qwen3"].template)
    for effort, level in zip(
        ("minimal", "low", "medium", "high", "xhigh", "max"), levels.split(), strict=True
    ):
        assert f"[{level}]" in prompt(frontend, USER, thinking=Thinking(True, effort))


@pytest.mark.parametrize("field", ["", "{{ raise_exception('no') if 'null' in field.type }}"])
def test_a_template_that_walks_schemas_takes_a_tool_with_no_arguments_or_a_nullable_one(tmp_path, field):
    walk = "{% for t in tools or () %}{% for field in t.function.parameters.properties.values() %}"
    frontend = frontend_for(tmp_path, walk + field + "{% endfor %}{% endfor %}" + STYLES["qwen3"].template)
    nullable = Tool("@nullable", "", closed(x={"type": ["string", "null"]}))
    text = prompt(frontend, USER, tools=(Tool("@bare", "", {"type": "object"}), nullable))
    assert "@bare" in text and ('"nullable": true' if field else '["string", "null"]') in text


def test_a_switch_of_another_name_is_found(tmp_path):
    template = STYLES["qwen3"].template.replace("enable_thinking is false", "think_mode == 'disabled'")
    assert prompt(frontend_for(tmp_path, template), USER, thinking=Thinking(False)).endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("qwen3", "<|im_start|>user"),
        ("harmony", "<|end|><|start|>user"),
        ("messages", "<|eom|><|start|>user"),
    ],
)
def test_a_token_that_starts_another_turn_ends_the_reply(player, name, start):
    style = STYLES[name]
    outcome = player(name).play(style.thought.format("Hm.") + style.answer.format("Yes.") + start + " Again?")
    assert (outcome.content, outcome.finish) == ("Yes.", "stop")


def test_a_thought_that_only_the_vocabulary_shows_is_no_content(tmp_path):
    template = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    player = Player(replace(STYLES["qwen3"], template=template), tmp_path)
    outcome = player.play("<think>\nHm.\n</think>\n\nUse <think>.<|im_end|>")
    assert (outcome.reasoning, outcome.content) == ("Hm.", "Use <think>.")
    assert not player.frontend.supports_thinking


@pytest.mark.parametrize(("style", "declared"), [("qwen3", False), ("gemma4", True)])  # only Qwen has tokens
def test_a_thought_that_the_template_does_not_show_is_steered(tmp_path, style, declared):
    end = STYLES[style].end
    player = Player(
        replace(STYLES[style], template="{{ messages | map(attribute='content') | join }}"), tmp_path
    )
    number = Constraint("json_schema", '{"type": "integer"}')
    outcome = player.play(f"<think>Hm.</think>12{end}", thinks=declared, constraint=number)
    assert (outcome.reasoning, outcome.content) == ("Hm.", "12")
    script = f"<think>Hm.</think>{STYLES['qwen3'].calls(CALL)}{end}"
    outcome = player.play(script, thinks=declared, tools=TOOLS, tool_choice="required")
    assert (outcome.reasoning, outcome.calls) == ("Hm.", [CALL])
    outcome = player.play(f"<think>{'1' * 50}{end}", thinking=Thinking(budget=5), thinks=declared)
    assert 0 < len(outcome.reasoning) <= 5 and outcome.content.strip("1") == ""
    if declared:
        assert player.play(f"<think>Hm.</think>{end}").content == "<think>Hm.</think>"


def test_a_template_that_thinks_only_at_an_effort_has_its_thought_split(tmp_path):
    template = (
        "{% set effort = reasoning_effort | default('no_think') %}"
        "{{ raise_exception('no') if effort not in ('no_think', 'low', 'high') }}[{{ effort }}]"
        "{% set opener, closer = '<think{}>'.format(':x'), '</think{}>'.format(':x') %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}<|sep|>"
        "{{ opener ~ m.reasoning_content ~ closer if m.role == 'assistant' }}{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant<|sep|>{{ opener }}"
        "{{ closer if effort == 'no_think' }}{% endif %}"
    )
    player = Player(replace(STYLES["qwen3"], template=template), tmp_path)
    for thinking, level in ((Thinking(True), "high"), (Thinking(True, "low"), "low")):
        assert prompt(player.frontend, USER, thinking=thinking).startswith(f"[{level}]")
        outcome = player.play("Hm.</think:x>Yes.<|im_end|>", thinking=thinking)
        assert (outcome.reasoning, outcome.content) == ("Hm.", "Yes.")
    for thinking in (Thinking(), Thinking(False)):
        assert player.play("Yes.<|im_end|>", thinking=thinking).content == "Yes."


def test_no_other_control_token_reaches_the_client(player):
    outcome = player("gemma4").play('<|channel>thought\na<|tool>b<channel|>c<|"|>d<tool_call|><turn|>')
    assert (outcome.reasoning, outcome.content) == ("ab", "cd")


@pytest.mark.parametrize("request_", [{}, {"tool_choice": "required"}])
@pytest.mark.parametrize("recipient", ["", "weather"])
def test_inkling_thinks_before_a_call_whose_header_may_name_the_tool(player, recipient, request_):
    """Its template has no generation prompt, and leaves out the name that its model writes."""
    style, inkling = STYLES["inkling"], player("inkling")
    assert prompt(inkling.frontend, USER).endswith("Hi<|end_message|><|message_model|>")
    remark = "" if request_ else "Checking."
    said = remark and style.answer.format(remark) + style.between_calls
    script = style.thought.format("Hm.") + said + recipient + style.calls(CALL) + style.end
    outcome = obeys(inkling, script, tools=TOOLS, **request_)
    assert (outcome.reasoning, outcome.content, outcome.calls) == ("Hm.", remark, [CALL])
