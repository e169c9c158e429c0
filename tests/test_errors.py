"""The array-only errors, against rlax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

import fhjax as fh

RNG = np.random.default_rng(0)
Q, NEXT_Q = jnp.asarray(RNG.normal(size=(2, 5, 3)))
PROBS = jnp.array([0.2, 0.5, 0.3])


@pytest.mark.parametrize("terminated", [False, True])
def test_classic_errors_match_rlax(terminated):
    q, next_q, discount = Q[0], NEXT_Q[0], 0.9 * (not terminated)
    step = {"reward": 0.5, "terminated": terminated, "discount": 0.9}
    actual = [
        fh.errors.td(q[0], next_q[0], **step),
        fh.errors.q_learning(q, next_q, action=1, **step),
        fh.errors.sarsa(q, next_q, action=1, next_action=2, **step),
        fh.errors.expected_sarsa(q, next_q, action=1, next_probs=PROBS, **step),
    ]
    expected = [
        rlax.td_learning(q[0], 0.5, discount, next_q[0]),
        rlax.q_learning(q, 1, 0.5, discount, next_q),
        rlax.sarsa(q, 1, 0.5, discount, next_q, 2),
        rlax.expected_sarsa(q, 1, 0.5, discount, next_q, PROBS),
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("horizon", [1, 5])
def test_each_horizon_bootstraps_from_the_previous_horizon(horizon):
    q, next_q = Q[:horizon], NEXT_Q[:horizon]
    bootstrap = [jnp.zeros(3), *next_q]
    step = {"reward": 0.5, "terminated": False}
    np.testing.assert_allclose(
        fh.errors.fhq(q, next_q, action=2, **step),
        [rlax.q_learning(q[h], 2, 0.5, 1.0, bootstrap[h]) for h in range(horizon)],
    )
    np.testing.assert_allclose(
        fh.errors.fhtd(q[:, 0], next_q[:, 0], **step),
        [0.5 + bootstrap[h][0] - q[h, 0] for h in range(horizon)],
    )


def test_no_gradient_flows_through_a_target():
    def sum_errors(q, next_q):
        return fh.errors.fhq(q, next_q, action=0, reward=1.0, terminated=False).sum()

    q_gradient, next_q_gradient = jax.grad(sum_errors, (0, 1))(Q, NEXT_Q)
    assert (q_gradient[:, 0] == -1).all()
    assert not next_q_gradient.any()


def test_termination_masks_an_infinite_next_value():
    error = fh.errors.fhtd(jnp.zeros(2), jnp.full(2, jnp.inf), reward=1.0, terminated=True)
    assert (error == 1).all()


def test_numpy_values_accept_a_traced_action():
    def compute_error(action):
        step = {"reward": 1.0, "terminated": False, "discount": 1.0}
        return fh.errors.q_learning(np.array([1.0, 0.5]), [1.0, 2.0], action=action, **step)

    assert jax.jit(compute_error)(1) == 2.5
