"""The device's sampler against a plain one that sorts."""

import numpy as np
import pytest
from scipy.stats import chisquare

from tpu_models.engine.device import sampling
from tpu_models.engine.scheduling.plans import NO_TOKEN

DRAWS, VOCAB = 6000, 600
LOGITS = np.random.default_rng(0).normal(size=VOCAB).astype(np.float32) * 2


def distribution(logits, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0):
    order = np.argsort(-logits)
    odds = np.exp((logits[order].astype(float) - logits.max()) / temperature)
    odds[odds < min_p] = 0
    odds[top_k or len(odds) :] = 0
    odds[np.cumsum(odds) - odds >= top_p * odds.sum()] = 0
    return (odds / odds.sum())[np.argsort(order)]


def draw(logits, seeds, steps, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0):
    rows = len(seeds)
    floats = (np.full(rows, value, np.float32) for value in (temperature, top_p, min_p))
    keys = np.stack([np.zeros(rows), seeds], axis=1).astype(np.uint32)
    settings = sampling.Filters(*floats, np.full(rows, top_k, np.int32), keys, np.uint32(steps))
    return np.asarray(sampling.sample(np.broadcast_to(logits, (rows, VOCAB)), settings))


def p_value(tokens, expected):
    counts, common = np.bincount(tokens, minlength=VOCAB), expected * len(tokens) >= 5
    seen = np.append(counts[common], counts[~common].sum())
    wanted = np.append(expected[common], expected[~common].sum()) * len(tokens)
    return chisquare(seen[wanted > 0], wanted[wanted > 0]).pvalue


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_p": 0.6},
        {"top_k": 5},
        {"top_k": 400, "temperature": 5.0},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 70, "top_p": 0.8, "min_p": 0.01},
    ],
    ids=str,
)
def test_samples_follow_the_filtered_distribution(settings):
    tokens = draw(LOGITS, np.arange(DRAWS) // 50, np.arange(DRAWS) % 50, **settings)
    expected = distribution(LOGITS, **settings)
    assert expected[tokens].min() > 0
    assert p_value(tokens, expected) > 1e-3


def test_the_statistic_notices_a_biased_sampler():
    assert (
        p_value(draw(LOGITS, np.arange(DRAWS), np.zeros(DRAWS), temperature=1.15), distribution(LOGITS))
        < 1e-6
    )


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 1e-9}], ids=str
)
def test_extreme_settings_are_greedy(settings):
    assert set(draw(LOGITS, np.arange(DRAWS), np.zeros(DRAWS), **settings)) == {LOGITS.argmax()}


def test_logits_that_are_not_finite_give_no_token():
    logits = np.tile(LOGITS, (4, 1))
    logits[0, 7], logits[1], logits[2, 3] = np.nan, -np.inf, np.inf
    assert sampling.greedy(logits).tolist() == [NO_TOKEN] * 3 + [LOGITS.argmax()]
    assert draw(logits, np.arange(4), np.zeros(4), top_k=1).tolist() == [NO_TOKEN] * 3 + [LOGITS.argmax()]
