"""Nobody can tell from a reply that speculation was on."""

import json
import random

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from mlxd.protocol.generation import Chat, Constraint, Generation, Image, Message, Sampling, Thinking, Tool
from mlxd.worker.engine.cache_manager import groups
from mlxd.worker.engine.scheduler.passes import ScheduledPass
from mlxd.worker.model.attention.forms import FORMS
from mlxd.worker.model.kv.batch import Stack
from mlxd.worker.model.kv.recurrent import RecurrentState
from support import drafters, vision
from support.drafts import Informed, always_draft, draft_at_depth
from support.worker import Worker, endless, raw

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "ready": {"type": "boolean"}},
    "required": ["name", "ready"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True)
def several_groups(monkeypatch):
    """So that these short prompts fall into several groups, some of them padded."""
    monkeypatch.setattr(groups, "_MOST_PADDING", 12)


def varied_requests(rng, images=()):
    def sampling():
        options = [{"temperature": 0}, {"temperature": 0.8}, {"temperature": 1, "top_k": 10}, {"top_p": 0.7}]
        penalties = [{}, {"repetition_penalty": 1.3}, {"frequency_penalty": 0.8, "presence_penalty": 0.4}]
        return Sampling(seed=rng.randrange(1000), **rng.choice(options), **rng.choice(penalties))

    def chat(**fields):
        shown = tuple(rng.sample(images, rng.choice([0, 1, 2, 2]))) if images else ()
        return Chat((Message("user", "ab " * rng.randint(1, 20), images=shown),), **fields)

    thinks = Thinking(enabled=True, budget=5, wrap_up="So.")
    features = [
        {"thinking": Thinking(enabled=False), "top_logprobs": 2, "prediction": "ab ab cd"},
        {"thinking": thinks},
        {"thinking": Thinking(enabled=True, budget=4, steering=True)},
        {"thinking": thinks, "constraint": Constraint("json_schema", json.dumps(SCHEMA))},
        {"thinking": Thinking(enabled=False), "stop": ("e", "T", "4")},
        {"thinking": thinks, "prompt": chat(tools=(Tool("f", "", SCHEMA),), tool_choice="required")},
    ]
    return [
        Generation(**{"prompt": chat(), "sampling": sampling(), "max_tokens": rng.randint(25, 45)} | each)
        for each in features
    ]


def compare(folder, seed, choose_drafters, images=(), choose_form=None, **settings):
    """Returns the numbers of drafted and accepted tokens."""
    rng = random.Random(seed)
    requests = varied_requests(rng, images)
    with Worker(folder, speculation=False, prefix_cache=False, kv_bits=settings.get("kv_bits")) as plain:
        expected = plain.run_staggered(requests, rng)
    with Worker(folder, **settings) as worker:
        replies = [outcome.tokens for outcome in expected]
        if choose_form:
            worker.service.model.timings.choose = choose_form
        always_draft(worker, choose_drafters(worker.scheduler.speculator.drafters, replies, rng), rng)
        outcomes = worker.run_staggered(requests, rng)
    assert [each.reply for each in outcomes] == [each.reply for each in expected], "replies differ"
    for ours, theirs in zip(outcomes[0].logprobs, expected[0].logprobs, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=0.1 if settings.get("kv_bits") else 1e-3)
    return sum(o.usage.drafted_tokens for o in outcomes), sum(o.usage.accepted_drafts for o in outcomes)


def mixed(own, replies, rng):
    return [*own, Informed(replies, 0.25, rng), Informed(replies, 0, rng)]


def often_wrong(own, replies, rng):
    """Even a few dozen of these drafts include both right and wrong ones."""
    return [*own, *[Informed(replies, 0.25, rng)] * 3]


def always_wrong(own, replies, rng):
    return [Informed(replies, 1, rng)]


@pytest.mark.parametrize("kind", ["full", "window", "shared-window", "sinks", "recurrent"])
def test_any_drafts_on_any_cache(tiny_model, kind):
    folder = tiny_model(kind, family="qwen3.6")
    drafted, accepted = compare(folder, 1, mixed)
    assert drafted > accepted > 0
    drafted, accepted = compare(folder, 2, always_wrong)
    assert drafted > accepted == 0


@pytest.mark.parametrize("kind", ["mamba", "opaque"])
def test_drafts_on_a_cache_that_can_only_be_rewound(tiny_model, kind):
    """Only a row that is alone drafts, so few run at once."""
    drafted, accepted = compare(tiny_model(kind), 0, often_wrong, max_batch=2)
    assert drafted > accepted > 0


@pytest.mark.parametrize(
    ("kind", "kv_bits", "unused"),
    [("sinks", None, {"dequantized"}), ("full", 8, {"window", "slices"})],
    ids=["windows-and-sinks", "quantized"],
)
def test_any_form_of_attention_in_any_layer_and_pass(tiny_model, kind, kv_bits, unused):
    rng, used = random.Random(0), []

    def any_form(call, forms):
        used.append(rng.choice([name for name in forms if name not in used] or forms))
        return used[-1]

    folder = tiny_model(kind, family="qwen3.6", num_attention_heads=8, num_key_value_heads=1)
    drafted, accepted = compare(folder, 1, mixed, choose_form=any_form, kv_bits=kv_bits)
    assert drafted > accepted > 0 and set(used) == set(FORMS) - unused


@pytest.mark.parametrize(
    ("pattern", "liking"),
    [(None, 0), ("[a-z]+", 2), ("([ab][ac])+", 30)],
    ids=["prose", "steady", "changing"],
)
def test_drafts_under_top_k_and_a_mask_are_seldom_sampled_twice(tiny_model, monkeypatch, pattern, liking):
    folder, rng = tiny_model("full", family="qwen3.6"), random.Random(0)
    letter = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("a")
    request = Generation(
        Chat((Message("user", "ab"),)),
        Sampling(1, top_k=20, seed=3, logit_bias={letter: liking}, ignore_eos=bool(pattern)),
        max_tokens=60,
        thinking=Thinking(enabled=False),
        constraint=pattern and Constraint("regex", pattern),
    )
    with Worker(folder, speculation=False) as plain:
        (expected,) = plain.run_staggered([request], rng)
    resample, resamples = ScheduledPass.resample, []
    monkeypatch.setattr(ScheduledPass, "resample", lambda self: resamples.append(self) or resample(self))
    with Worker(folder) as worker:
        always_draft(worker, [Informed([expected.tokens], 0, rng)], rng)
        (outcome,) = worker.run_staggered([request], rng)
    assert outcome.reply == expected.reply
    assert outcome.usage.accepted_drafts > 10 and len(resamples) <= 2


@pytest.mark.parametrize(("kind", "bits"), [("recurrent", None), ("recurrent-experts", 8)])
def test_an_mtp_head(tiny_model, kind, bits):
    folder = tiny_model(kind, family="qwen3.6", mtp=True, bits=bits)
    assert compare(folder, 3, lambda own, *rest: [own[-1], *mixed([], *rest)])[0] > 0


@pytest.mark.parametrize(
    ("kind", "build", "kv_bits"),
    [
        ("latent", drafters.mtp, None),
        ("shared-window", drafters.assistant, None),
        ("recurrent", drafters.dflash, 8),
        ("full", drafters.dflash2, None),
    ],
)
def test_a_head_from_a_folder_of_its_own(tiny_model, tmp_path, kind, build, kv_bits):
    folder = tiny_model(kind, family="qwen3.6")
    settings = {"draft_folder": str(build(folder, tmp_path)), "kv_bits": kv_bits}
    assert compare(folder, 5, lambda own, *rest: [own[-1], *mixed([], *rest)], **settings)[1] > 0


@pytest.mark.parametrize(("kind", "draft"), [("full", "recurrent"), ("recurrent", "window")])
def test_a_draft_model_with_another_cache(tiny_model, kind, draft):
    folder, draft_folder = (tiny_model(each, family="qwen3.6") for each in (kind, draft))
    assert (
        compare(folder, 4, lambda own, *rest: [own[-1], *mixed([], *rest)], draft_folder=str(draft_folder))[0]
        > 0
    )


@pytest.mark.parametrize(
    ("kind", "build", "kv_bits"),
    [
        ("qwen3.5", drafters.mtp, 8),
        ("qwen3-vl", drafters.dflash, None),
        ("gemma4", drafters.assistant, None),
        ("gemma3", None, None),
    ],
)
def test_prompts_with_images(vision_model, tmp_path, kind, build, kv_bits):
    folder, images = (
        vision_model(kind),
        [Image(vision.encoded(vision.sample_image(n)), at=2) for n in range(3)],
    )
    draft = build(folder, tmp_path) if build else vision_model("smolvlm")
    settings = {"images": images, "draft_folder": str(draft), "kv_bits": kv_bits}
    drafted, accepted = compare(folder, 7, lambda own, *rest: [own[-1], *mixed([], *rest)], **settings)
    assert drafted > accepted > 0


def test_quantized_keys_and_values(tiny_model):
    assert compare(tiny_model("recurrent", family="qwen3.6", mtp=True), 5, mixed, kv_bits=8)[1] > 0


def test_the_comparison_fails_when_recurrent_state_is_not_undone(tiny_model, monkeypatch):
    commit = RecurrentState.commit

    def break_undo(*arguments):  # after the load, whose checks would switch drafts off
        monkeypatch.setattr(RecurrentState, "commit", lambda self, keep: commit(self, [self.step.width]))
        return always_wrong(*arguments)

    with pytest.raises(AssertionError, match="replies differ"):
        compare(tiny_model("recurrent", family="qwen3.6"), 2, break_undo)


def test_the_comparison_fails_when_rejected_keys_are_kept(tiny_model, monkeypatch):
    commit, spoilt = Stack.commit, []

    def keep_one_more(stack, keep):
        if min(keep) < max(keep) and len(spoilt) < 12:  # more would overrun a row's capacity
            spoilt.append(keep := [min(each + 1, max(keep)) for each in keep])
        commit(stack, keep)

    monkeypatch.setattr(Stack, "commit", keep_one_more)
    with pytest.raises(AssertionError, match="replies differ"):
        compare(tiny_model("full", family="qwen3.6"), 1, mixed)


@pytest.mark.parametrize("kind", ["full", "window", "recurrent"])
def test_a_draft_model_that_equals_the_model_is_always_right_when_sampling(tiny_model, kind):
    folder, rng = tiny_model(kind), random.Random(6)
    requests = [raw([seed] * (1 + 9 * seed), 60, endless(temperature=0.7, seed=seed)) for seed in range(3)]
    with Worker(folder, draft_folder=str(folder)) as worker:
        always_draft(worker, worker.scheduler.speculator.drafters[-1:], rng)
        outcomes = worker.run_staggered(requests, rng)
        again = worker.run(raw(requests[2].prompt.tokens + outcomes[2].tokens, 20, requests[2].sampling))
    assert again.usage.cached_tokens > 60  # the drafter's cache was restored too
    assert all(o.usage.accepted_drafts == o.usage.drafted_tokens > 0 for o in [*outcomes, again])


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model):
    with pytest.raises(ValueError, match="another vocabulary"):
        Worker(tiny_model("full"), draft_folder=str(tiny_model("full", family="gemma4")))


def test_the_limit_does_not_hide_an_earlier_stop_in_the_same_step(tmp_path):
    request = Generation(Chat((Message("user", "Go"),)), Sampling(temperature=0), stop=("2",), max_tokens=33)
    with Worker(drafters.reciter("recurrent", tmp_path, mtp=True)) as worker:
        draft_at_depth(worker, worker.scheduler.speculator.drafters[-1], 16)
        outcome = worker.run(request)
        budgeted = worker.run(replace(request, thinking=Thinking(budget=4), stop=(), max_tokens=8))
    assert (outcome.finished.reason, outcome.usage.completion_tokens) == ("stop", 31)
    assert outcome.usage.accepted_drafts >= 29
    assert budgeted.reply[1][0][1] == drafters.THOUGHT[:4]


def test_a_request_that_fails_while_a_pass_is_ahead_leaves_the_draft_model_usable(tiny_model):
    with Worker(tiny_model("full"), draft_folder=str(tiny_model("full"))) as worker:
        failing = worker.submit(raw([1, 2, 3], 50, choices=2, speculate=False))
        worker.step(6)
        assert worker.scheduler._next is not None
        worker.scheduler.cache.sequences[0].reply.push = None  # its next token raises
        worker.drain()
        assert failing.failed and len(worker.run(raw([1, 2, 3], 5)).tokens) == 5
