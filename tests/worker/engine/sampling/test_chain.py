import json

import mlx.core as mx
import numpy as np
import pytest

from mlxd.protocol.generation import Sampling
from mlxd.worker.engine.sampling import chain, choice, noise, output
from mlxd.worker.engine.sampling.choice import choose, is_clear_winner
from mlxd.worker.engine.sampling.noise import noise_for, noise_for_all
from mlxd.worker.engine.sampling.output import SamplerOutput
from mlxd.worker.engine.sampling.top_k import top_k
from mlxd.worker.plan.ops import Result
from mlxd.worker.plan.sampling import SampleRequest, model_defaults, resolve

INPUTS = mx.array([3, 0, 1])


@pytest.fixture(autouse=True, params=["cpu", "gpu"])
def branches(request, monkeypatch):
    """The sampler has short cuts for the CPU. Every test also runs the operations that a GPU gets."""
    for module in (choice, noise, output):
        monkeypatch.setattr(module, "ON_GPU", request.param == "gpu")


@pytest.fixture
def row(tmp_path):
    return lambda width, **asked: resolve(Sampling(**asked), model_defaults(tmp_path), width)


def at(params, position, **fields):
    return SampleRequest(params, params.noise_stream(0), position, **fields)


def sample(logits, requests):
    return choose(chain.process(logits, requests, INPUTS), requests)


def packed(*tokens):
    return np.array(tokens, np.uint32).tobytes()


def expected_chances(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits)[: top_k or None]
    chances = np.exp((logits[order] - logits.max()) / temperature)
    chances /= chances.sum()
    chances *= (np.cumsum(chances) - chances < top_p) & (chances >= min_p * chances[0])
    result = np.zeros(len(logits))
    result[order] = chances / chances.sum()
    return result


@pytest.mark.parametrize(
    ("spread", "asked"),
    [
        (3, {}),
        (3, {"temperature": 0.5}),
        (3, {"top_k": 7}),
        (3, {"top_p": 0.8}),
        (3, {"min_p": 0.1, "temperature": 1.5}),
        (3, {"top_k": 20, "top_p": 0.7, "min_p": 0.05, "temperature": 0.8}),
        (0.1, {"top_p": 0.9}),  # a nucleus far larger than usual
    ],
)
def test_samples_follow_the_distribution(row, spread, asked):
    logits, count = np.random.default_rng(0).normal(size=400).astype(np.float32) * spread, 6000
    settings, expected = row(400, seed=1, **asked), expected_chances(logits, **asked) * count
    requests = [at(settings, position) for position in range(count)]
    seen = np.bincount(sample(mx.array(np.tile(logits, (count, 1))), requests).tolist(), minlength=400)
    assert not seen[expected == 0].any()
    common = expected > 5
    chi_square = ((seen - expected)[common] ** 2 / expected[common]).sum()
    assert chi_square < common.sum() + 4 * np.sqrt(2 * common.sum())


@pytest.mark.parametrize(("width", "count"), [(50, 50), (320, 5), (5003, 20), (49152, 256), (151936, 1)])
def test_top_k_equals_a_sort(width, count):
    logits = np.random.default_rng(width).normal(size=(3, width)).astype(np.float32)
    values, tokens = top_k(mx.array(logits), count)
    assert tokens.tolist() == np.argsort(-logits)[:, :count].tolist()
    assert values.tolist() == (-np.sort(-logits))[:, :count].tolist()


def test_the_noise_is_the_same_wherever_it_is_computed(row):
    requests = [at(row(5000, seed=3), position) for position in range(4)]
    assert mx.allclose(
        noise_for(mx.arange(5000, dtype=mx.uint32), requests), noise_for_all(5000, requests), atol=1e-4
    )


def test_ties_fall_the_same_way_in_any_batch(row):
    logits = mx.array(np.random.default_rng(1).integers(0, 4, (60, 2000)).astype(np.float32))
    kinds = [{"top_k": 3}, {"top_k": 50}, {"top_p": 0.1}, {"temperature": 0}, {}]
    requests = [at(row(2000, seed=place, **kinds[place % 5]), place) for place in range(60)]
    alone = [sample(logits[place : place + 1], [request]).item() for place, request in enumerate(requests)]
    assert sample(logits, requests).tolist() == alone


def test_each_stage_changes_only_the_rows_that_ask_for_it(row):
    def greedy(**asked):
        return row(4, temperature=0, **asked)

    cases = [
        (at(greedy(), 0), 0),
        (at(greedy(logit_bias={3: 10}), 0), 3),
        (at(greedy(repetition_penalty=2), 0, seen=packed(0)), 1),
        (at(greedy(repetition_penalty=1.2), 2, seen=packed(0, 0, 0)), 0),  # once, however often it occurs
        (at(greedy(repetition_penalty=3), 2, drafts=(1, 3)), 2),
        (at(greedy(repetition_penalty=3, repetition_window=1), 2, drafts=(1, 3)), 0),
        (at(greedy(presence_penalty=2), 0, seen=packed(0)), 0),  # the prompt does not count
        (at(greedy(presence_penalty=1.5), 1, output=packed(0)), 1),
        (at(greedy(presence_penalty=0.6), 2, output=packed(0, 0)), 0),
        (at(greedy(frequency_penalty=0.6), 1, output=packed(0)), 0),
        (at(greedy(frequency_penalty=0.6), 2, output=packed(0), drafts=(1, 2)), 1),  # a draft makes two
        (at(greedy(), 0, mask=packed(0b1100)), 2),
    ]
    requests, expected = zip(*cases, strict=True)
    logits = mx.array([[4.0, 3.0, 2.0, -1.0]] * len(cases))
    assert sample(logits, requests).tolist() == list(expected)
    assert [sample(logits[:1], [request]).item() for request in requests] == list(expected)
    assert logits.tolist() == [[4.0, 3.0, 2.0, -1.0]] * len(cases)


@pytest.mark.parametrize("asked", [{"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-30}])
def test_extreme_settings_leave_the_best_token(row, asked):
    assert sample(mx.array([[1.0, 3.0, 2.0]]), [at(row(3, **asked), 0)]).tolist() == [1]


def test_log_probabilities_are_the_models_own(row):
    logits = mx.log(mx.array([[0.1, 0.6, 0.3]] * 2))
    requests = [at(row(3, temperature=0, logit_bias={0: 50}), 0, num_logprobs=count) for count in (None, 2)]
    SamplerOutput(logits, requests, INPUTS).read_into(result := Result())
    tokens, logprobs = result.tokens, result.logprobs
    assert tokens == [0, 0] and list(logprobs) == [1]
    assert logprobs[1].sampled == pytest.approx(np.log(0.1))
    assert logprobs[1].top == [(1, pytest.approx(np.log(0.6))), (2, pytest.approx(np.log(0.3)))]


def test_defaults_come_from_the_generation_config(tmp_path, row):
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"temperature": 0.6, "top_k": 20, "top_p": None})
    )
    settings = row(100, top_k=0)
    assert (settings.temperature, settings.top_k, settings.top_p) == (0.6, 0, 1.0)


@pytest.mark.parametrize("asked", [{"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.2, "temperature": 1.5}])
def test_a_clear_winner_is_chosen_under_any_mask_that_allows_it(row, asked):
    rng, width = np.random.default_rng(0), 64
    logits, params = mx.array(rng.normal(0, 3, (300, width))), row(width, seed=1, **asked)
    requests = [at(params, position) for position in range(300)]
    tokens, clear = np.array(sample(logits, requests)), np.array(is_clear_winner(logits, requests))
    changed = np.zeros(300, bool)
    for share in (0.1, 0.5, 0.9):
        allowed = rng.random((300, width)) < share
        allowed[range(300), tokens] = True
        masks = np.packbits(allowed, axis=1, bitorder="little")
        masked = [at(params, position, mask=mask.tobytes()) for position, mask in enumerate(masks)]
        changed |= np.array(sample(logits, masked)) != tokens
    assert clear.sum() > 50 and changed.sum() > 5 and not (clear & changed).any()
