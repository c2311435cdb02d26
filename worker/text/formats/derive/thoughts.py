"""Finds the markers around a thought and around an answer."""

import re
from dataclasses import replace

from .....protocol.generation import Message
from ..format import Format, ThoughtMarkers, Wrapper
from ..markers import TAG, leading_space, trailing_space
from .samples import ANSWER, ARGUMENTS, FOLLOW_UP, THOUGHT, TOOLS, VALUES, Samples, after, before, between

# Only for tags that a template mentions and never writes.
_THINK = re.compile("think", re.IGNORECASE)
_THOUGHT_WORDS = re.compile("think|thought|reason|inner", re.IGNORECASE)
_ANSWER_WORDS = re.compile(r"\W*(\w+_)?(answer|response|solution)\W*", re.IGNORECASE)


def find_message_format(samples: Samples) -> Format:
    thought, bridge = _written_thought(samples)
    thought = (
        thought or _prompted_thought(samples) or _stripped_thought(samples) or _mentioned_thought(samples)
    )
    if thought:
        thought = replace(thought, empty=_empty_spacing(samples, thought))
    answer = _written_wrapper(samples, thought, bridge)
    if thought and not answer.open:
        answer = _mentioned_wrapper(samples, thought) or answer
    return Format(thought, answer, bridge=bridge, sign_off=_sign_off(samples, answer))


def _written_thought(samples: Samples) -> tuple[ThoughtMarkers | None, str]:
    """From a template that renders earlier reasoning, beside an answer or only beside a call."""
    prompt, text = samples.prompt(), samples.reply(Message("assistant", ANSWER, THOUGHT))
    closing = between(text, THOUGHT, ANSWER)
    if not closing:
        prompt, text = samples.prompt(tools=TOOLS), samples.calls(ARGUMENTS, reasoning=THOUGHT)
        closing = between(text, THOUGHT, VALUES[0])
        if not samples.markers(closing):
            return None, ""
    if not closing.strip():
        return None, ""
    if prompt.rstrip().endswith(closing.strip()) and not samples.bridge_in(closing):
        # The prompt holds an empty thought, as its template has a switch of its own that is off by default.
        prompt = prompt.rstrip().removesuffix(closing.strip())
    opener = _opener(samples, prompt, before(text, THOUGHT))
    if not opener.strip():
        return None, ""
    bridge = samples.bridge_in(closing)
    if bridge and (close := before(closing, bridge)).strip():
        return ThoughtMarkers(opener, close), bridge
    return ThoughtMarkers(opener, _closer(samples, opener, closing)), ""


def _opener(samples: Samples, prompt: str, lead: str) -> str:
    header, prompt_rest, opener = samples.align(prompt, lead)
    if opener.strip():
        return opener
    if prompt_rest.strip():
        return prompt_rest
    # The prompt opens the thought. Its marker is what a turn without one lacks, or else the last marker.
    others = (samples.earlier_lead, samples.prompt(thinking=False))
    rest = max((samples.align(header, other)[1] for other in others), key=len)
    atoms = samples.atoms(header)
    start = len(atoms) - len(samples.atoms(rest))
    if not rest.strip() or (rest[0].isalnum() and start and samples.is_marker(atoms[start - 1])):
        start = max((at for at, atom in enumerate(atoms[:start]) if samples.is_marker(atom)), default=0)
    return "".join(atoms[start:]) + opener


def _closer(samples: Samples, opener: str, closing: str) -> str:
    """The part of the text after a thought that closes it. The rest opens what comes next."""
    atoms, first = samples.atoms(closing), samples.atoms(opener.strip())[0]
    markers = [at for at, atom in enumerate(atoms) if samples.is_marker(atom)]
    if not markers:
        return closing
    if again := [at for at in markers[1:] if atoms[at] == first]:
        return "".join(atoms[: again[0]])
    return "".join(atoms[: markers[0] + 1]) + leading_space("".join(atoms[markers[0] + 1 :]))


def _prompted_thought(samples: Samples) -> ThoughtMarkers | None:
    """From a generation prompt that opens a thought, or holds an empty one."""
    on, off, lead = samples.prompt(), samples.prompt(thinking=False), samples.earlier_lead
    for text in (off, on, lead, samples.lead):
        if len(markers := samples.markers(text)) < 2:
            continue
        opener, closer = markers[-2:]
        head, _, rest = text.rpartition(closer)
        head, _, inside = head.rpartition(opener)
        switched = text is off and on != off and on.rstrip() in (head.rstrip(), head + opener)
        if not (inside + rest).strip() and opener != closer and (switched or closer in _closers_of(opener)):
            newline = "\n" if "\n" in inside or on.endswith(opener + "\n") else ""
            return ThoughtMarkers(opener + newline, newline + closer + rest)
    opener = (samples.markers(on) or [""])[-1]
    if opener and on.rstrip().endswith(opener) and opener not in lead:
        closers = [
            closer for closer in _closers_of(opener) if closer in samples.source or closer in samples.tokens
        ]
        if closers or (closers := samples.markers(samples.align(on, off)[2])):
            return ThoughtMarkers(opener + trailing_space(on), trailing_space(on) + closers[0])
    return None


def _stripped_thought(samples: Samples) -> ThoughtMarkers | None:
    """From a template that cuts the thought out of earlier answers."""
    for closer in dict.fromkeys(TAG.findall(samples.source)):
        opener = closer.replace("/", "", 1)
        if opener == closer:
            continue
        earlier = Message("assistant", opener + THOUGHT + closer + ANSWER)
        later = (Message("user", FOLLOW_UP), Message("assistant", "Yes."), Message("user", "Why?"))
        text = samples.reply(earlier, *later)
        if ANSWER in text and THOUGHT not in text:
            return ThoughtMarkers(opener + "\n", "\n" + closer)
    return None


def _mentioned_thought(samples: Samples) -> ThoughtMarkers | None:
    """From instructions that ask the model to think between tags, or from a switch and a pair of tags."""
    on, off = samples.whole_prompt(), samples.whole_prompt(thinking=False)
    asked = [pair for pair in _pairs(on) if _THOUGHT_WORDS.search(pair[0]) or pair[0] not in off]
    words = _THOUGHT_WORDS if on != off else _THINK  # without a switch, only the plainest name will do
    named = [pair for pair in _pairs(samples.source) if words.search(pair[0])]
    for opener, closer in asked + named:
        newline = "\n" if opener + "\n" in on else ""
        return ThoughtMarkers(opener + newline, newline + closer)
    # With tags for the final answer alone, all that comes before them is the thought.
    final = next((opener for opener, _ in _pairs(on) if "final" in opener.lower()), None)
    header = samples.markers(samples.prompt())
    if final and header:
        return ThoughtMarkers(header[-1] + after(samples.prompt(), header[-1]), f"\n{final}\n")
    return None


def _pairs(text: str) -> list[tuple[str, str]]:
    tags = dict.fromkeys(TAG.findall(text))
    return [(tag, closer) for tag in tags for closer in _closers_of(tag) if closer in tags]


def _closers_of(tag: str) -> list[str]:
    words = (("start", "end"), ("begin", "end"), ("START", "END"), ("BEGIN", "END"), ("prefix", "suffix"))
    spellings = [tag[:1] + "/" + tag[1:], tag[:2] + "/" + tag[2:], *(tag.replace(*pair) for pair in words)]
    return [spelling for spelling in spellings if spelling != tag]


def _empty_spacing(samples: Samples, thought: ThoughtMarkers) -> str:
    gap = re.escape(thought.open.strip()) + r"(\s*)" + re.escape(thought.close.strip())
    shown = (re.search(gap, text) for text in (samples.prompt(thinking=False), samples.answer))
    usual = trailing_space(thought.open) + leading_space(thought.close)
    return next((match[1] for match in shown if match), usual)


def _written_wrapper(samples: Samples, thought: ThoughtMarkers | None, bridge: str) -> Wrapper:
    _, _, opener = samples.align(samples.prompt(), samples.lead)
    if thought:
        close = thought.close.strip() + bridge
        if close in opener or (not bridge and close in samples.lead):
            opener = after(samples.lead, close)
    trailer, markers = samples.trailer, samples.markers(samples.trailer)
    if not opener.strip():
        return Wrapper("", leading_space(trailer) if markers else "")
    if len(markers) < 2 or markers[0] in samples.ends:
        return Wrapper(opener)
    return Wrapper(opener, trailer.partition(markers[0])[0] + markers[0])


def _sign_off(samples: Samples, answer: Wrapper) -> str:
    """Markers that come after the answer's own and before the token that ends the turn."""
    trailer = samples.trailer.removeprefix(answer.close) if answer.close.strip() else ""
    markers = samples.markers(trailer)
    ends = [marker for marker in markers if marker in samples.ends] or markers[-1:]
    return before(trailer, ends[0]).strip() if ends and not answer.optional else ""


def _mentioned_wrapper(samples: Samples, thought: ThoughtMarkers) -> Wrapper | None:
    """Tags for the answer that a template asks for, or cuts out of earlier answers."""
    on, off = samples.whole_prompt(), samples.whole_prompt(thinking=False)
    for opener, closer in _pairs(samples.source):
        if opener == thought.close.strip():
            return Wrapper("", "\n" + closer)
        beside_thought = re.search(rf"{re.escape(thought.close.strip())}[^.]*{re.escape(opener)}", on)
        is_asked_for = beside_thought and opener not in off and opener != thought.open.strip()
        is_for_tools = "tool" in opener or opener in samples.tool_loop
        if (is_asked_for or _ANSWER_WORDS.fullmatch(opener)) and not is_for_tools:
            return Wrapper(opener, closer, optional=True)
    return None
