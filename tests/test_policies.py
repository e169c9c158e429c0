"""Policies, and the sampling from 32-bit words that they use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhjax as fh
from fhjax._core import random
from fhjax.policies import convert_policy
from tests.support.helpers import assert_mean_is

BITS = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32)


@pytest.mark.parametrize(
    ("policy", "values", "expected"),
    [
        (fh.epsilon_greedy(0.2), [1.0, 3.0, 2.0, 0.0], [0.05, 0.85, 0.05, 0.05]),
        (fh.epsilon_greedy(0.3), [-48.0, -49.0, -48.0], [0.45, 0.1, 0.45]),
        (fh.epsilon_greedy(0.0), [0.0, 1.0], [0, 1]),
        (fh.epsilon_greedy(1.0), [0.0, 1.0], [0.5, 0.5]),
        (fh.epsilon_greedy(0.1), [2.0], [1]),
        (fh.epsilon_greedy(lambda t: 1 / t), [0.0, 1.0], [0.125, 0.875]),
        (fh.epsilon_greedy(0.0), [1.0, 0.0] * 20, [0.05, 0] * 20),
        (fh.uniform_policy(), [0.0, 5.0, 1.0], [1 / 3] * 3),
        (convert_policy([[0.25, 0, 0.75, 0]], 4), [0.0] * 4, [0.25, 0, 0.75, 0]),
        (convert_policy([np.arange(30) / 435], 30), [0.0] * 30, np.arange(30) / 435),
    ],
)
def test_samples_follow_the_probabilities(policy, values, expected):
    values = jnp.array(values)
    np.testing.assert_allclose(policy.probs(values, 0, 4), expected, atol=1e-12)
    actions = jax.vmap(lambda bits: policy.sample(bits, values, 0, 4))(BITS)
    assert_mean_is(np.eye(len(values))[actions], expected)


@pytest.mark.parametrize("bits", [0, 2**32 - 1])
def test_extreme_bits_never_sample_an_index_of_probability_zero(bits):
    table = random.compute_thresholds(np.array([0.0, 1.0, 0.0]))
    assert random.categorical(jnp.uint32(bits), table) == 1


def test_draw_matches_jax_fold_in():
    key = jax.random.key(123)
    actual = random.draw(random.to_words(key), 0, 7)
    np.testing.assert_array_equal(actual, jax.random.key_data(jax.random.fold_in(key, 7)))
