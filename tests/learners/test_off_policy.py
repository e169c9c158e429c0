"""The off-policy learners beyond the shared suite: limits under features, options, saved state."""

import chex
import jax
import numpy as np
import optax
import pytest

import fhjax as fh
from tests.support import fixed_points, learner_cases
from tests.support.fixed_points import BEHAVIOUR, ENV, FEATURES, TARGET
from tests.support.helpers import BAIRD, assert_mean_is, sweep
from tests.support.learner_cases import (
    A,
    S,
    compute_predictions,
    get_cases,
    parametrize_cases,
    stack_episodes,
)

KEY, STATES = jax.random.key(0), np.arange(S)
V, Q, CLASSIC = fh.tabular(S), fh.tabular(S, A), {"step_size": 0.1, "discount": 0.9}


@pytest.mark.slow
@parametrize_cases(
    get_cases(
        "gtd2-secondary_step_ratio=2.0-trace_decay=0.7",
        "tdc-secondary_step_ratio=0.5",
        "tdrc-secondary_step_ratio=0.5-trace_decay=0.7-regularization=0.8",
        "emphatic_td",
        "vtrace-trace_decay=0.7-max_ratio=0.9",
        "chained_td-horizon=3",
    )
)
def test_learner_converges_to_its_fixed_point_under_features(case):
    values = fh.linear(2, features=FEATURES)
    half_life = 50.0 if case.constructor is fh.emphatic_td else 1000.0  # its updates are larger
    learner = case.make_learner(values, step_size=fh.inverse_time(0.1, half_life))
    trial = fh.Trial(ENV, learner, BEHAVIOUR, TARGET)

    def learn_values(key):
        params = fh.run(key, trial, steps=300_000, record_every=300_000).params
        return jax.vmap(learner.predict, (None, 0))(params, STATES)[:, -1]

    learned = jax.vmap(learn_values)(jax.random.split(KEY, 16))
    assert learned.std(0).max() < 0.03
    assert_mean_is(learned, case.compute_fixed_point(ENV, BEHAVIOUR, TARGET, FEATURES))


@pytest.mark.slow
def test_clipped_horizon_traces_learn_the_clipped_policys_values():
    step_size = fh.inverse_time(0.1, 400.0)
    learner = fh.fh_vtrace(V, horizon=4, trace_decay=0.7, step_size=step_size, max_ratio=0.8)
    clipped = fixed_points.clip_policy(BEHAVIOUR, TARGET, 0.8)
    exact = fh.dp.state_values(ENV, clipped / clipped.sum(1, keepdims=True), horizon=4)
    assert abs(exact - fh.dp.state_values(ENV, TARGET, horizon=4)).max() > 0.05
    trial = fh.Trial(ENV, learner, BEHAVIOUR, TARGET)
    assert_mean_is(learner_cases.compute_final_values(trial), exact)


@pytest.mark.slow
def test_gradient_td_reduces_the_error_on_baird_when_every_trace_is_truncated():
    """With the factor 1 - lambda on its correction at a truncation, TDC(1) would be TD(0) here."""
    values = fh.linear(8, features=BAIRD.features, initial=BAIRD.initial_weights)
    learner = fh.tdc(values, step_size=2**-8, discount=0.99, trace_decay=1.0)
    trial = fh.Trial(BAIRD, learner, BAIRD.behaviour_policy, BAIRD.target_policy, time_limit=1)
    errors = fh.run(KEY, trial, steps=20_000, record_every=100).records["value_error"]
    assert errors[-1] < errors[0] / 2


def test_secondary_weights_are_kept_saved_and_started_from(tmp_path):
    trial = fh.Trial(ENV, fh.tdc(V, **CLASSIC), BEHAVIOUR, TARGET)
    results = sweep(lambda: trial, seeds=1, steps=50, keep_params=True)
    params = fh.final_params(results, trial, seed=0)
    assert np.all(params.weights.secondary != 0)
    fh.save_params(params, tmp_path / "agent.nc")
    restarted = fh.Trial(
        ENV, trial.learner, BEHAVIOUR, TARGET, start=fh.load_params(tmp_path / "agent.nc", trial)
    )
    chex.assert_trees_all_equal(restarted.resolved.init_params(KEY, 0), params)


@pytest.mark.parametrize("constructor", [fh.gtd2, fh.emphatic_td])
def test_a_traced_trace_decay_of_zero_matches_the_constant(constructor):
    steps = stack_episodes(learner_cases.make_episodes(0))

    def predict(trace_decay):
        learner = constructor(V, **CLASSIC, trace_decay=trace_decay)
        return compute_predictions(learner, steps, STATES)

    np.testing.assert_allclose(jax.jit(predict)(0.0), predict(0.0), atol=1e-12)


def test_gradient_td_ignores_the_features_of_a_terminal_state():
    learner = fh.tdc(fh.linear(2), **CLASSIC)
    transition = fh.Transition(np.ones(2), 0, 1.0, np.full(2, np.nan), terminated=True)
    params = learner.update(learner.init(KEY, np.ones(2)), transition)
    np.testing.assert_allclose(params.weights.inner, 0.1)


@pytest.mark.slow
def test_retrace_reads_the_ratios_of_the_trials_policies():
    """Under a deterministic target policy, its trace factor equals that of tree backup."""
    target, settings = np.eye(A)[[0, 1, 2, 0]], {"horizon": 3, "trace_decay": 0.9, **CLASSIC}
    retrace, tree_backup = (
        fh.run(KEY, fh.Trial(ENV, constructor(Q, **settings), BEHAVIOUR, target), steps=200).params
        for constructor in (fh.fh_retrace, fh.fhtb_lambda)
    )
    np.testing.assert_allclose(retrace.weights, tree_backup.weights, atol=1e-12)


@pytest.mark.parametrize(
    "learner",
    [fh.tdrc(V, **CLASSIC), fh.emphatic_td(V, **CLASSIC), fh.chained_td(V, horizon=2, **CLASSIC)],
    ids=["tdrc", "emphatic_td", "chained_td"],
)
@pytest.mark.parametrize(
    ("apply_option", "message"),
    [
        (fh.with_replay, "gradient, emphatic and chained TD"),
        (lambda learner: fh.Trial(ENV, learner, BEHAVIOUR, num_envs=2), "^num_envs needs"),
        (fh.with_tidbd, "gradient, emphatic or chained TD"),
        (fh.with_deepening, "needs a fixed-horizon learner"),
        (lambda learner: fh.with_base(learner, np.ones(S)), "needs a fixed-horizon learner"),
    ],
)
def test_an_option_that_does_not_apply_raises(learner, apply_option, message):
    with pytest.raises(ValueError, match=message):
        apply_option(learner)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fh.gtd2(Q, **CLASSIC), "needs state values"),
        (
            lambda: fh.tdc(fh.network(learner_cases.BiasFree(), optax.sgd), **CLASSIC),
            "need values from tabular",
        ),
        (lambda: fh.tdc(V, **CLASSIC, secondary_step_ratio=-1), "secondary_step_ratio must be"),
        (lambda: fh.tdrc(V, **CLASSIC, regularization=None), "regularization must be"),
        (lambda: fh.emphatic_td(V, **CLASSIC, trace_decay=2), "trace_decay must be"),
        (lambda: fh.vtrace(V, **CLASSIC, trace_decay=-0.1), "trace_decay must be"),
        (lambda: fh.vtrace(V, **CLASSIC, max_ratio=0), "max_ratio must be above 0"),
        (lambda: fh.fh_vtrace(V, **CLASSIC, horizon=4, n=2, trace_decay=0.5), "use n=1"),
        (lambda: fh.chained_td(V, **CLASSIC, horizon=0), "horizon must be a whole number"),
        (lambda: fh.retrace(V, **CLASSIC, trace_decay=0.5), "needs action values"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
