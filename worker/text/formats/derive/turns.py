"""Finds the tokens that end a turn, and those that start another."""

from dataclasses import replace

from .....protocol.generation import Message
from ..format import Format
from .samples import ANSWER, FOLLOW_UP, QUESTION, RESULT, SYSTEM, USER, VALUES, Samples, before, between


def find_turn_tokens(samples: Samples, format: Format, call_ends: str) -> Format:
    own = "\0".join(format.texts)

    def tokens(text: str) -> list[str]:
        return [atom for atom in samples.atoms(text) if atom in samples.tokens]

    ends = [*tokens(samples.trailer), *tokens(call_ends)]
    with_system = samples.render([Message("system", SYSTEM), USER], (), True, True)
    # What the template writes before each role's text. Its first marker starts that role's turn.
    headers = [
        between(samples.earlier_answer, ANSWER, FOLLOW_UP),
        between(samples.tool_loop, VALUES[0], RESULT),
        between(with_system, SYSTEM, QUESTION),
        before(with_system, SYSTEM),
        samples.header,
    ]
    closers = {*ends, *samples.markers(own)} - set(samples.markers(format.bridge))
    firsts = (
        next((marker for marker in samples.markers(header) if marker not in closers), "")
        for header in headers
    )
    starts = [marker for marker in firsts if marker in samples.tokens]
    ends, starts = ([token for token in dict.fromkeys(group) if token not in own] for group in (ends, starts))
    # Where nothing closes a turn, as in GLM, the model ends it by starting the next.
    closed = samples.markers(samples.trailer)
    return replace(format, ends=tuple(ends if closed else ends + starts), starts=tuple(starts))
