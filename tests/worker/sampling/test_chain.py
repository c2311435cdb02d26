import json

import mlx.core as mx
import numpy as np
import pytest

from mlxd.protocol.generation import Sampling
from mlxd.worker.sampling.chain import sample
from mlxd.worker.sampling.draw import Draw
from mlxd.worker.sampling.largest import largest
from mlxd.worker.sampling.noise import noise_for, noise_for_all
from mlxd.worker.sampling.picks import Picks
from mlxd.worker.sampling.settings import RowSampling, model_defaults


@pytest.fixture
def row(tmp_path):
    def make(width, prompt=(), **asked):
        return RowSampling(Sampling(**asked), model_defaults(tmp_path), 0, list(prompt), width)

    return make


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
    draws = [Draw(settings, position) for position in range(count)]
    seen = np.bincount(sample(mx.array(np.tile(logits, (count, 1))), draws).tolist(), minlength=400)
    assert not seen[expected == 0].any()
    common = expected > 5
    chi_square = ((seen - expected)[common] ** 2 / expected[common]).sum()
    assert chi_square < common.sum() + 4 * np.sqrt(2 * common.sum())


@pytest.mark.parametrize(("width", "count"), [(50, 50), (320, 5), (5003, 20), (49152, 256), (151936, 1)])
def test_largest_equals_a_sort(width, count):
    logits = np.random.default_rng(width).normal(size=(3, width)).astype(np.float32)
    values, tokens = largest(mx.array(logits), count)
    assert tokens.tolist() == np.argsort(-logits)[:, :count].tolist()
    assert values.tolist() == (-np.sort(-logits))[:, :count].tolist()


def test_the_noise_is_the_same_wherever_it_is_computed(row):
    draws = [Draw(row(5000, seed=3), position) for position in range(4)]
    assert mx.allclose(
        noise_for(mx.arange(5000, dtype=mx.uint32), draws), noise_for_all(5000, draws), atol=1e-4
    )


def test_ties_fall_the_same_way_in_any_batch(row):
    logits = mx.array(np.random.default_rng(1).integers(0, 4, (60, 2000)).astype(np.float32))
    kinds = [{"top_k": 3}, {"top_k": 50}, {"top_p": 0.1}, {"temperature": 0}, {}]
    draws = [Draw(row(2000, seed=place, **kinds[place % 5]), place) for place in range(60)]
    alone = [sample(logits[place : place + 1], [draw]).item() for place, draw in enumerate(draws)]
    assert sample(logits, draws).tolist() == alone


def test_each_stage_changes_only_the_rows_that_ask_for_it(row):
    logits = mx.array([[4.0, 3.0, 2.0, -1.0]] * 7)
    rows = [
        row(4, temperature=0),
        row(4, temperature=0, logit_bias={3: 10}),
        row(4, [0], temperature=0, repetition_penalty=2),
        row(4, [0], temperature=0, presence_penalty=2),  # the prompt does not count
        row(4, temperature=0, presence_penalty=1.5),
        row(4, temperature=0, frequency_penalty=0.6),
        row(4, temperature=0),
    ]
    rows[4].observe(0)
    rows[5].observe(0)
    draws = [Draw(settings, 0) for settings in rows]
    draws[5] = Draw(rows[5], 1, drafts=[0])  # one emitted and one drafted make two
    draws[6] = Draw(rows[6], 0, allowed=np.array([0b1100], np.int32))
    assert sample(logits, draws).tolist() == [0, 3, 1, 0, 1, 1, 2]
    assert logits.tolist() == [[4.0, 3.0, 2.0, -1.0]] * 7


@pytest.mark.parametrize("asked", [{"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-30}])
def test_extreme_settings_leave_the_best_token(row, asked):
    assert sample(mx.array([[1.0, 3.0, 2.0]]), [Draw(row(3, **asked), 0)]).tolist() == [1]


def test_log_probabilities_are_the_models_own(row):
    logits = mx.log(mx.array([[0.1, 0.6, 0.3]] * 2))
    draws = [Draw(row(3, temperature=0, logit_bias={0: 50}), 0)] * 2
    tokens, odds = Picks(logits, draws, [None, 2]).read()
    assert tokens == [0, 0] and list(odds) == [1]
    assert odds[1].chosen == pytest.approx(np.log(0.1))
    assert odds[1].top == [(1, pytest.approx(np.log(0.6))), (2, pytest.approx(np.log(0.3)))]


def test_defaults_come_from_the_generation_config(tmp_path, row):
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"temperature": 0.6, "top_k": 20, "top_p": None})
    )
    settings = row(100, top_k=0)
    assert (settings.temperature, settings.top_k, settings.top_p) == (0.6, 0, 1.0)
