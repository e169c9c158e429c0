"""LSTD, through `logs.fit`."""

import functools
import itertools

import jax
import numpy as np
import pytest

import fhjax as fh
from fhjax.datasets import log as log_module
from fhjax.logs import Log
from tests.support.fixed_points import BEHAVIOUR, ENV, FEATURES, TARGET
from tests.support.helpers import assert_mean_is
from tests.support.learner_cases import get_cases, parametrize_cases

KEY = jax.random.key(0)
VALUES = fh.linear(2, features=FEATURES)
CASES = get_cases(
    "td",
    "td_lambda-trace_decay=0.7",
    "emphatic_td-trace_decay=0.7",
    "vtrace-trace_decay=0.7-max_ratio=0.9",
)


@functools.cache
def record_log(step_count, time_limit=None):
    learner = fh.td(VALUES, step_size=0.0, discount=0.9)
    trial = fh.Trial(ENV, learner, BEHAVIOUR, time_limit=time_limit)
    return fh.logs.record(KEY, trial, steps=step_count)


@parametrize_cases(CASES, quick=["emphatic_td-trace_decay=0.7"])
def test_the_reference_updates_sum_to_zero_at_the_fit(case, monkeypatch):
    """At a step size near 0 the weights move by the sum of the updates at their initial value."""
    monkeypatch.setattr(log_module, "CHUNK_BYTES", 700)
    log, step_size = record_log(200, time_limit=6), 1e-8
    weights = fh.logs.fit(case.make_learner(VALUES), log, target_policy=TARGET).weights[:, 0]
    ratios = TARGET[log.obs, log.action] / log.behaviour_probs
    columns = log.obs, log.action, log.reward, log.next_obs, log.terminated, log.truncated
    steps = [fh.Transition(*row, ratio=ratio) for *row, ratio in zip(*columns, ratios, strict=True)]
    ends = [0, *np.flatnonzero(log.terminated | log.truncated) + 1, len(log)]
    episodes = [steps[start:stop] for start, stop in itertools.pairwise(ends)]
    case = case._replace(settings=case.settings | {"step_size": step_size})

    def sum_updates(start):
        final = case.compute_reference_weights(lambda s, _: FEATURES[s], start, episodes)[-1][0]
        return abs(final - start).max() / step_size

    assert sum_updates(np.array(weights)) < 1e-5 * sum_updates(np.array(weights) + 1)


@pytest.mark.slow
@parametrize_cases(CASES)
def test_the_fit_converges_to_the_learners_fixed_point(case):
    log, learner = record_log(400_000), case.make_learner(VALUES)
    fits = [
        fh.logs.fit(learner, log[i : i + 20_000], target_policy=TARGET).weights[:, 0]
        for i in range(0, len(log), 20_000)
    ]
    exact = case.compute_fixed_point(ENV, BEHAVIOUR, TARGET, FEATURES)
    assert_mean_is(np.array(fits) @ FEATURES.T, exact)


def test_a_state_that_is_only_a_successor_has_value_zero():
    learner = fh.tdc(fh.tabular(3, num_signals=2), step_size=0.1, discount=0.5)
    params = fh.logs.fit(learner, Log(np.arange(3), [[1.0, 2.0], [4.0, 6.0], [0.0, 0.0]]))
    np.testing.assert_allclose(params.weights.inner, [[3, 5], [4, 6], [0, 0]], atol=1e-12)
    assert not params.weights.secondary.any()


def test_dependent_features_of_any_scale_give_the_same_values():
    log, features = record_log(200, time_limit=6), np.c_[1e-9 * FEATURES[:, 0], FEATURES @ [1, 2]]
    features = np.c_[features, 1e6 * FEATURES[:, 1]]
    expected, actual = (
        x @ fh.logs.fit(fh.td(fh.linear(len(x.T), features=x), step_size=0, discount=0.9), log)[0]
        for x in (FEATURES, features)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_an_infinite_sum_raises_unless_there_is_a_ridge():
    learner, log = fh.td(fh.tabular(2), step_size=0.1, discount=1.0), Log([0, 1, 0], np.ones(3))
    with pytest.raises(ValueError, match="no unique solution"):
        fh.logs.fit(learner, log)
    np.testing.assert_allclose(fh.logs.fit(learner, log, ridge=0.5).weights, 2)


@parametrize_cases(get_cases("td-n=3", "monte_carlo", "chained_td-horizon=3"))
def test_a_learner_with_no_least_squares_form_raises(case):
    with pytest.raises(ValueError, match="no least-squares form"):
        fh.logs.fit(case.make_learner(VALUES), Log([0, 1, 0], np.ones(3)))


def test_fixed_horizon_fit_clips_ratios_as_its_learner_does():
    log = fh.logs.Log(
        obs=np.zeros(2, int),
        action=np.arange(2),
        reward=np.arange(2.0),
        terminated=np.ones(2, bool),
        behaviour_probs=np.full(2, 0.5),
    )
    learner = fh.fh_vtrace(fh.tabular(1), horizon=1, step_size=0.1, max_ratio=1.0)
    params = fh.logs.fit(learner, log, target_policy=np.array([[0.25, 0.75]]))
    np.testing.assert_allclose(params.weights, 1 / (0.5 + 1))  # the ratio 1.5 is clipped to 1
