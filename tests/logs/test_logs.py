"""Learning from recorded rows."""

import tracemalloc

import chex
import jax
import numpy as np
import pandas as pd
import pytest

import fhjax as fh
from fhjax.datasets import log as log_module
from fhjax.logs import Log
from tests.support.helpers import assert_mean_is, make_random_mdp, sweep
from tests.support.learner_cases import LEARNERS, A, S, parametrize_cases

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
ENV = make_random_mdp(RNG, S, A)
BEHAVIOUR, TARGET = RNG.dirichlet(np.full(A, 10.0), (2, S))


def assert_close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=0, atol=1e-10)


def predict_all(learner, params, observations):
    return np.array(jax.vmap(learner.predict, (None, 0), 1)(params, observations))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(log_module, "CHUNK_BYTES", 700)


# One learner for each way of reading a log: ratios, time limits, next actions, and whole episodes.
QUICK_LEARNERS = {"fhtd-horizon=8-n=3", "fh_sarsa-horizon=4", "monte_carlo"}


@parametrize_cases(LEARNERS, quick=QUICK_LEARNERS)
def test_replaying_a_runs_log_gives_its_weights(case, small_chunks):
    learner = case.make_learner(fh.tabular(S, case.num_actions))
    policy, target = (fh.epsilon_greedy(0.3), None) if case.num_actions else (BEHAVIOUR, TARGET)
    trial = fh.Trial(ENV, learner, policy, target, time_limit=6)
    log = fh.logs.record(KEY, trial, steps=200)
    row_count = int(np.flatnonzero(log.terminated | log.truncated)[-1]) + 1
    expected = fh.run(KEY, trial, steps=row_count).params
    replayed = fh.logs.learn(KEY, learner, log[:row_count], target_policy=target)
    assert abs(learner.optimizer.get_weights(expected.weights)).max() > 0.1
    assert_close(replayed[:2], expected[:2])


def test_a_log_sweeps_like_a_simulated_trial():
    log = Log(RNG.integers(S, size=50), RNG.normal(size=50), episode=np.arange(50) // 10)

    def create_trial(horizon, step_size):
        learner = fh.fhtd(fh.tabular(S), horizon=horizon, n=2, step_size=step_size)
        score = fh.logs.scorer(learner, log)
        return fh.Trial(log, learner, record={"error": lambda params: score(params)[-1]})

    grid = {"horizon": [3, 4], "step_size": [0.1, 0.3]}
    results = sweep(create_trial, grid, seeds=1, episodes=10, keep_params=True)
    learner = (trial := create_trial(4, 0.3)).learner
    swept = fh.final_params(results, trial, seed=0, horizon=4, step_size=0.3)
    assert_close(swept.weights, fh.logs.learn(KEY, learner, log, passes=2).weights)
    assert_close(
        results["error"][1, 1, 0, -1].item(), fh.logs.scorer(learner, log)(swept)[-1].item()
    )


def replace_row(column, row, value):
    return np.where(np.arange(len(column)) == row, value, column)


OBS, REWARDS = np.arange(10), np.repeat([0.0, 1.0], 5)
LOGS_WITH_BOUNDARY = {
    "terminated": Log(OBS, REWARDS, terminated=OBS == 4),
    "truncated": Log(OBS, REWARDS, truncated=OBS == 4),
    "label": Log(OBS, REWARDS, episode=np.repeat(["a", "b"], 5)),
    "group": Log(OBS, REWARDS, group=OBS // 5),
    "next_obs": Log(OBS, REWARDS, next_obs=replace_row(np.minimum(OBS + 1, 9), 4, 4)),
    "missing date": Log(pd.Series(OBS, pd.to_datetime(OBS + OBS // 5, unit="D")), REWARDS),
    "NaN reward": Log(OBS, replace_row(REWARDS, 4, np.nan)),
    "NaN observation": Log(replace_row(OBS, 4, np.nan), REWARDS),
    "pandas NA": Log(pd.Series(OBS, dtype="Int64").mask(OBS == 4), pd.Series(REWARDS)),
}
PREDICTION_LEARNER = fh.fhtd(fh.tabular(10), horizon=2, step_size=0.5)


@pytest.mark.parametrize("log", LOGS_WITH_BOUNDARY.values(), ids=LOGS_WITH_BOUNDARY)
def test_nothing_is_learned_across_a_boundary(log):
    values = fh.tabular(10)
    for learner in (
        fh.fhtd(values, horizon=4, n=2, step_size=0.5),
        fh.fhtd_lambda(values, horizon=4, trace_decay=0.9, step_size=0.5),
        fh.td_lambda(values, trace_decay=0.9, step_size=0.5, discount=1.0),
    ):
        learned = predict_all(learner, fh.logs.learn(KEY, learner, log, passes=3), OBS)
        assert (learned[:, :5] == 0).all() and (learned[:, 5] > 0).all()
    for bootstrap in (False, True):
        fitted = predict_all(
            PREDICTION_LEARNER, fh.logs.fit(PREDICTION_LEARNER, log, bootstrap=bootstrap), OBS
        )
        assert_close(fitted[:, :6], np.outer([1.0, 2.0], OBS[:6] == 5))


def test_values_propagate_across_the_same_rows_without_a_boundary():
    assert_close(
        predict_all(PREDICTION_LEARNER, fh.logs.fit(PREDICTION_LEARNER, Log(OBS, REWARDS)), OBS)[
            :, 4
        ],
        np.array([0, 1.0]),
    )


@pytest.mark.parametrize("bootstrap", [False, True])
def test_an_off_policy_fit_converges_to_the_exact_values(bootstrap):
    learner = fh.fhtd(fh.tabular(S), horizon=3, step_size=0.1, discount=0.9)
    log = fh.logs.record(KEY, fh.Trial(ENV, learner, BEHAVIOUR, time_limit=9), steps=200_000)
    fits = [
        fh.logs.fit(learner, log[i : i + 10_000], bootstrap=bootstrap, target_policy=TARGET)
        for i in range(0, len(log), 10_000)
    ]
    exact = fh.dp.state_values(ENV, TARGET, horizon=3, discount=0.9)
    assert_mean_is([predict_all(learner, fit, np.arange(S)) for fit in fits], exact)


def test_the_direct_fit_equals_least_squares_across_chunks(small_chunks):
    x, signal = RNG.normal(size=(300, 3)), RNG.normal(size=(300, 2))
    learner = fh.fhtd(fh.linear(3, num_signals=2), horizon=4, step_size=0.1)
    steps = fh.per_step(predict_all(learner, fh.logs.fit(learner, Log(x, signal)), np.eye(3)))
    for k in range(4):  # the last row is only a successor
        assert_close(steps[k], np.linalg.lstsq(x[: 299 - k], signal[k:299])[0])


def test_the_direct_fit_beats_bootstrapping_on_non_markov_features():
    series = np.sin(np.arange(20_000) * 2 * np.pi / 20) + RNG.normal(0, 0.25, 20_000)
    train, test = fh.logs.from_series(series, lags=2).split(0.5)
    learner = fh.fhtd(fh.linear(3), horizon=10, step_size=0.1)

    def compute_error(**options):
        forecast = fh.per_step(
            predict_all(learner, fh.logs.fit(learner, train, **options), test.obs)
        )
        return np.mean((forecast[-1, :-10] - test.reward[9:-1]) ** 2)

    assert compute_error() < 0.15 < 0.4 < compute_error(bootstrap=True)


def test_the_score_is_the_error_against_the_sums_that_followed():
    log = Log(np.zeros(4), [1.0, 2.0, 4.0, 99.0], terminated=[0, 0, 1, 0])
    learner = fh.fhtd(fh.tabular(1, initial=1.0), horizon=2, step_size=0.1)
    expected = np.sqrt([np.mean([0, 1, 9]), np.mean([4, 25, 9])])
    assert_close(fh.logs.scorer(learner, log)(learner.init(KEY, 0)), expected)


def sample_geometric_logs(time_limit, gap_probability):
    """Each step has reward 1 and terminates with probability 0.2: G^5 = min(length, 5)."""
    rng, obs = np.random.default_rng(0), np.zeros(6000)
    reward = np.where(rng.random(len(obs)) < gap_probability, np.nan, 1)
    for lengths in rng.geometric(0.2, (20, 3000)):
        episode = np.repeat(np.arange(len(lengths)), np.minimum(lengths, time_limit))
        terminated = np.diff(episode, append=-1).astype(bool) & (lengths[episode] <= time_limit)
        yield Log(obs, reward, next_obs=obs, terminated=terminated[:6000], episode=episode[:6000])


@pytest.mark.parametrize(("time_limit", "gap_probability"), [(6, 0), (999, 0.1), (7, 0.1)])
def test_censoring_biases_neither_fit_nor_scorer(time_limit, gap_probability):
    learner = fh.fhtd(fh.tabular(1), horizon=5, step_size=0.1)
    logs, zeros = list(sample_geometric_logs(time_limit, gap_probability)), learner.init(KEY, 0)
    values = [learner.predict(fh.logs.fit(learner, log), 0)[-1] for log in logs]
    assert_mean_is(np.array(values), sum(0.8**k for k in range(5)))
    squared_errors = [fh.logs.scorer(learner, log)(zeros)[-1] ** 2 for log in logs]
    assert_mean_is(np.array(squared_errors), sum((2 * k + 1) * 0.8**k for k in range(5)))


def test_steps_beyond_the_time_limit_are_bootstrapped_by_fit_and_rejected_by_scorer():
    learner = fh.fhtd(fh.tabular(1), horizon=5, step_size=0.1)
    logs = list(sample_geometric_logs(time_limit=3, gap_probability=0))
    values = [learner.predict(fh.logs.fit(learner, log), 0)[-1] for log in logs]
    assert_mean_is(np.array(values), sum(0.8**k for k in range(5)))
    with pytest.raises(ValueError, match="5 steps long"):
        fh.logs.scorer(learner, logs[0])


def test_a_censored_fit_is_independent_of_the_chunk_size(monkeypatch):
    learner = fh.fhtd(fh.tabular(S), horizon=4, step_size=0.1)
    log = fh.logs.record(KEY, fh.Trial(ENV, learner, BEHAVIOUR, time_limit=6), steps=200)
    expected = fh.logs.fit(learner, log).weights
    monkeypatch.setattr(log_module, "CHUNK_BYTES", 700)
    assert_close(fh.logs.fit(learner, log).weights, expected)


def test_an_unfinished_longest_episode_is_not_a_time_limit():
    log = Log(np.zeros(6), np.ones(6), terminated=np.arange(6) == 1)
    learner = fh.fhtd(fh.tabular(1), horizon=10, step_size=0.1)
    assert np.isclose(fh.logs.scorer(learner, log)(learner.init(KEY, 0))[-1], np.sqrt(2.5))


def test_a_recorded_log_keeps_the_terminal_value():
    cycle = np.roll(np.eye(3), 1, 1)[:, None]
    env = fh.envs.from_arrays(cycle, [[1.0], [2.0], [4.0]], terminal_value=[10.0, 20.0, 40.0])
    learner = fh.fhtd(fh.tabular(3), horizon=4, step_size=1.0, discount=0.5)
    log = fh.logs.record(KEY, fh.Trial(env, learner, fh.uniform_policy()), steps=60)[3:]
    expected = np.asarray(fh.dp.state_values(env, fh.uniform_policy(), horizon=4, discount=0.5))
    for params in (
        fh.logs.learn(KEY, learner, log),
        fh.run(KEY, fh.Trial(log, learner), steps=50).params,
        fh.logs.fit(learner, log),
        fh.logs.fit(learner, log, bootstrap=True),
    ):
        assert_close(predict_all(learner, params, np.arange(3)), expected)
        assert_close(fh.logs.scorer(learner, log)(params), np.zeros(4))


def test_lags_do_not_span_a_missing_day():
    days = pd.to_datetime("2020-01-01") + pd.to_timedelta([0, 1, 2, 3, 5, 6, 7, 8], "D")
    log = fh.logs.from_series(pd.Series(np.arange(8.0), days), lags=2)
    steps, rows = log.transitions(log_module.RequiredColumns())
    assert rows.tolist() == [1, 2, 5, 6]
    assert steps.obs[0].tolist() == [1, 0, 1]
    assert steps.reward.tolist() == [2, 3, 6, 7]
    assert steps.truncated.tolist() == [False, True, False, True]


def test_a_long_log_is_read_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(log_module, "CHUNK_BYTES", 2**16)
    log = Log(RNG.integers(10, size=10**6), RNG.normal(size=10**6))
    for consume in (
        lambda log: fh.logs.learn(KEY, PREDICTION_LEARNER, log),
        lambda log: fh.logs.fit(PREDICTION_LEARNER, log),
    ):
        consume(log[:50_000])
        tracemalloc.start()
        consume(log)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < log.reward.nbytes / 2


CONTROL_LEARNER = fh.fhq(fh.tabular(10, 2), horizon=2, step_size=0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Log(OBS, REWARDS[1:]), "reward has 9 rows"),
        (lambda: Log(pd.DataFrame({"a": ["x"]}), [1]), "only numbers"),
        (
            lambda: fh.logs.learn(
                KEY, PREDICTION_LEARNER, Log(OBS, replace_row(REWARDS, 3, np.inf))
            ),
            "row 3",
        ),
        (
            lambda: fh.logs.learn(KEY, PREDICTION_LEARNER, Log(OBS, REWARDS * np.nan)),
            "no whole transition",
        ),
        (lambda: fh.logs.learn(KEY, PREDICTION_LEARNER, Log(OBS + 1, REWARDS)), "holds 10"),
        (lambda: fh.logs.learn(KEY, CONTROL_LEARNER, Log(OBS, REWARDS)), "needs the log's action"),
        (
            lambda: fh.logs.fit(PREDICTION_LEARNER, Log(OBS, REWARDS, episode=OBS // 2)),
            "2 steps long",
        ),
        (lambda: fh.logs.fit(CONTROL_LEARNER, Log(OBS, REWARDS)), "state values"),
        (
            lambda: fh.Trial(Log(OBS, REWARDS), PREDICTION_LEARNER, fh.uniform_policy()),
            "already taken",
        ),
        (lambda: fh.logs.from_series(REWARDS, times=OBS[::-1]), "sort them"),
        (
            lambda: fh.logs.learn(
                KEY,
                PREDICTION_LEARNER,
                Log(OBS, REWARDS, action=0 * OBS),
                target_policy=fh.uniform_policy(),
            ),
            "behaviour_probs",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
