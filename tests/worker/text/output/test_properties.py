"""What holds for any text that a model may write: no crash, and the same result however tokens split it."""

import cProfile
import json
import re
from random import Random

import pytest

from mlxd.protocol.errors import RequestError
from mlxd.protocol.events import Channel
from mlxd.protocol.generation import Generation, RawText, Tool
from mlxd.worker.text.formats.values import as_json
from mlxd.worker.text.output.stops import Stops
from support import mutations
from support.formats import WIDTH, Outcome
from support.styles import STYLES

TYPES = {"s": "string", "n": "integer", "o": "object", "l": "array", "m": ["string", "null"]}
TOOLS = (
    Tool("f", "", {"type": "object", "properties": {k: {"type": v} for k, v in TYPES.items()}}),
    Tool("g"),
)


def play(player, script, split, **request):
    """Control tokens stay whole. `split` cuts the bytes between them into tokens of any length."""
    outcome = player.start(tools=TOOLS, **request)
    table = outcome.reply._bytes = list(outcome.reply._bytes)
    for index, part in enumerate(player._marker.split(script)):
        for piece in [None] if index % 2 else split(part.encode()):
            table.append(piece)
            if not outcome.finish:
                outcome.push(player.tokenizer.token_to_id(part) if index % 2 else len(table) - 1)
    outcome.pieces += outcome.reply.cut()
    return outcome


def whole(data):
    return [data] if data else []


def check_reply(random, player):
    style = player.style
    tags = re.findall(r"</?[^<>]+>", style.calls(("f", {"s": "a", "l": [1]})))
    atoms = [*mutations.HAZARDS, *style.family.markers, *tags]
    calls = [
        (
            random.choice("ffg"),
            {random.choice("ssnolmx"): mutations.value(random, atoms) for _ in range(count)},
        )
        for count in random.choice([[0], [1], [3], [2, 1]])
    ]
    thought = style.thought.format(mutations.text(random, atoms))
    script = thought + style.answer.format(mutations.text(random, atoms)) * random.randrange(2)
    script = mutations.mutated(random, script + style.calls(*calls) + style.end, atoms)
    stop = random.choice([(), ("b\n", "a<")])
    at_once = play(player, script, whole, stop=stop)
    streamed = play(player, script, lambda data: mutations.chunks(random, data), stop=stop)
    results = [(each.reasoning, each.content, each.calls, each.finish) for each in (at_once, streamed)]
    assert results[0] == results[1], script
    assert all(piece.text.encode() or piece.channel is Channel.CALL_END for piece in streamed.pieces), script


def check_value(random):
    value = mutations.value(random, depth=3)
    written = json.dumps(value, ensure_ascii=bool(random.randrange(2)), indent=random.choice([None, 1]))
    assert as_json(written, python=False) == written
    assert json.loads(as_json(repr(value), python=True)) == value
    slip = mutations.mutated(random, random.choice([written, repr(value)]))
    if (read := as_json(slip, python=bool(random.randrange(2)))) is not None:
        json.loads(read)


def check_stops(random):
    strings = tuple(mutations.text(random, "\n ", 4) for _ in range(random.randrange(4)))
    text, indent = mutations.text(random, "\n  \t", 20), random.choice([0, 0, 2])
    results = []
    for pieces in ([text], mutations.chunks(random, text)):
        stops = Stops(strings, indent)
        sent = "".join(stops.feed(piece) for piece in pieces if stops.matched is None)
        results.append((sent + stops.flush(), stops.matched))
    assert results[0] == results[1], (strings, text)
    sent, matched = results[0]
    assert text.startswith(sent + (matched or "")) and (matched is not None or sent == text)
    assert not any(string in sent for string in strings if string)


def check_detokenizer(random, player):
    tokens = [random.randrange(WIDTH) for _ in range(random.randrange(12))]
    tokens = [token for token in tokens if not player.frontend.token_bytes(token).startswith(b"<")]
    outcome = Outcome(player.frontend.prepare(Generation(RawText("a")), 1000).new_reply())
    for token in tokens:
        outcome.push(token)
    outcome.pieces += outcome.reply.cut()
    assert outcome.content == player.tokenizer.decode(tokens) == player.frontend.detokenize(tokens)


@pytest.mark.parametrize("name", STYLES)
def test_a_damaged_reply_reads_the_same_however_it_is_split(player, name):
    for seed in range(30):
        check_reply(Random(f"{name}{seed}"), player(name))


def test_text_after_a_bad_key_is_read_the_same_in_one_token_or_many(player):
    call = STYLES["qwen3"].calls(("f", {"n": 1}))
    script = '<tool_call>\n{"name": "f",a}' + call + "<|im_end|>"
    for split in (whole, lambda data: mutations.chunks(Random(0), data)):
        assert play(player("qwen3"), script, split).calls == [("f", {"n": 1})]


def test_text_after_a_header_with_no_end_is_read_the_same_in_one_token_or_many(player):
    script = "<|channel|>final\n\nYes<|channel|>analysis<|message|>Hm<|return|>"
    for split in (whole, lambda data: [bytes([byte]) for byte in data]):
        outcome = play(player("harmony"), script, split)
        assert (outcome.content, outcome.reasoning) == ("Yes", "Hm")


def test_a_call_with_neither_of_its_markers_is_text_in_one_token_or_many(player):
    script = '<|ns|><invoke name="g"><|ns|></invoke>\n</calls> and so on<|im_end|>'
    for split in (whole, lambda data: [bytes([byte]) for byte in data]):
        outcome = play(player("nested-tags"), script, split)
        assert not outcome.calls and outcome.content.endswith("</calls> and so on")


@pytest.mark.parametrize(("name", "tag"), [("qwen3.6", "</function>"), ("glm4.5", "</arg_value>")])
def test_a_slip_in_every_call_costs_the_same_for_each(player, name, tag):
    style, work = STYLES[name], []
    slipped = style.calls(("f", {"s": "a", "n": 1})).replace(tag, "", 1)
    for count in (50, 150):
        with cProfile.Profile() as profile:
            outcome = play(player(name), style.thought.format("a") + slipped * count + style.end, whole)
        assert outcome.calls == [("f", {"s": "a", "n": 1})] * count
        work.append(sum(entry.callcount for entry in profile.getstats()))
    assert work[1] < 3.5 * work[0]


def test_tags_that_nest_too_deeply_are_refused_as_json_is(player):
    style = STYLES["nested-tags"]
    call = style.calls(("f", {"o": "@"})).replace("@", "<|ns|><a>" * 400 + "1" + "<|ns|></a>" * 400)
    with pytest.raises(RequestError, match="nest over 256 levels"):
        play(player("nested-tags"), style.thought.format("a") + call + style.end, whole)


@pytest.mark.parametrize("check", [check_value, check_stops])
def test_values_and_stop_strings(check):
    for seed in range(400):
        check(Random(seed))


def test_streamed_text_is_the_tokenizers_decoding(player):
    for seed in range(100):
        check_detokenizer(Random(seed), player("qwen3"))
