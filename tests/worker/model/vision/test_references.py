"""Every family gives transformers' logits, through the engine's own scheduler and runner."""

import random

import mlx.core as mx
import numpy as np
import pytest

from mlxd.protocol.generation import Chat, Generation, Image, Message, Sampling
from mlxd.worker.engine.scheduler.drafters import DraftSource
from mlxd.worker.model.vision.inputs import ImagePass
from mlxd.worker.plan.spans import Layout
from support import vision
from support.drafts import draft_at_depth
from support.worker import Worker, raw

DECODED = 20  # the prompt's last tokens, which are generated
TEMPLATE = (
    "{% for part in messages[0].content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
)


class Script:
    """Stands in for a reply's grammar, and allows only the reference's next token."""

    def __init__(self, sequence, tokens):
        self._sequence, self._tokens = sequence, tokens

    def __call__(self):
        allowed = np.zeros(-(-vision.VOCABULARY // 32) * 32, bool)
        allowed[self._tokens[len(self._sequence.tokens)]] = True
        return np.packbits(allowed, bitorder="little").view(np.int32)


class RightThenWrong(DraftSource):
    name = "right, then wrong"

    def __init__(self, tokens):
        self._tokens = tokens

    def draft(self, sequence, depth):
        return self._offer([self._tokens[len(sequence.tokens)], 250, 251][:depth], [1.0] * depth)


def largest_error(folder, kind, chunk=11):
    """Over every chunk's last token, and every token that a decoding pass kept."""
    reference = vision.reference(kind)
    tokens, errors, seen = reference["tokens"].tolist(), {}, set()
    before, between, after = vision.PROMPT.split("{}")
    after = after.removesuffix(vision.TOKENIZER.decode(tokens[-DECODED:]))
    places = (len(before), len(before + between))
    images = tuple(Image(vision.encoded(each), at=at) for each, at in zip(vision.IMAGES, places, strict=True))
    chat = Chat((Message("user", before + between + after, images=images),))

    with Worker(folder, chat_template=TEMPLATE.replace("IMAGE", vision.KINDS[kind].image)) as worker:
        scheduler, runner, drafter = worker.scheduler, worker.engine.executor.runner, RightThenWrong(tokens)
        scheduler._prefill._sizer.width = lambda whole, *_: min(chunk, whole.width)
        scheduler.costs.merge_saving = lambda *_: 1
        draft_at_depth(worker, drafter, 3, lambda each: each is ours and each.remaining > 3)
        scheduler._decoding.overlap = lambda *_, **__: None
        forward = runner._forward

        def compare(cache, segments):
            forward(cache, segments)
            logits = np.array(runner._logits.astype(mx.float32)).reshape(len(segments), -1, vision.VOCABULARY)
            for row, segment in enumerate(segments):
                if segment.sequence == ours.id:
                    seen.add((len(segments), bool(segment.drafts)))
                    last = segment.start + len(segment.tokens) - 1
                    for kept in range(2 if segment.drafts else 1):
                        expected = reference["logits"][last + kept]
                        errors[last + kept] = abs(logits[row, kept, vision.COLUMNS] - expected).max()

        runner._forward = compare
        bias = dict.fromkeys(range(vision.FIRST_MARKER, vision.VOCABULARY), -100.0)
        text_row = worker.submit(
            raw(random.Random(0).choices(range(256), k=9), 5000, Sampling(logit_bias=bias))
        )
        outcome = worker.submit(Generation(chat, max_tokens=DECODED))
        ours = scheduler.queue.requests[outcome.id].ensure_sequence()
        ours.reply.allowed = Script(ours, tokens)
        assert ours.tokens.tolist() == tokens[:-DECODED]
        while not outcome.ended:
            worker.step()
        assert not text_row.ended
    assert outcome.tokens == tokens[-DECODED:]
    assert outcome.usage.drafted_tokens > outcome.usage.accepted_drafts > 0
    assert (2, True) in seen and len(errors) > DECODED + 4
    return max(errors.values())


@pytest.mark.parametrize("kind", vision.KINDS)
def test_two_images_through_chunks_a_batch_and_rejected_drafts(vision_model, kind):
    assert largest_error(vision_model(kind), kind) < 1e-3


@pytest.mark.parametrize(
    ("kind", "owner", "name", "broken"),
    [
        ("qwen3.5", Layout, "position_shift", 0),
        ("qwen3-vl", ImagePass, "_with_deepstack", lambda self, level, hidden: hidden),
        ("gemma3", ImagePass, "bidirectional", property(lambda self: None, lambda self, value: None)),
    ],
)
def test_the_comparison_fails_without_each_part(vision_model, monkeypatch, kind, owner, name, broken):
    monkeypatch.setattr(owner, name, broken, raising=False)
    assert largest_error(vision_model(kind), kind) > 0.05
