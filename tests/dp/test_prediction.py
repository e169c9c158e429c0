"""State distributions, error measures and fixed points, against independent NumPy."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import fhjax as fh
from fhjax.dp.pseudoinverse import compute_pseudoinverse
from tests.support.helpers import BAIRD, assert_mean_is, make_random_mdp, sweep

COLLISION, WALK = fh.envs.collision(), fh.envs.off_policy_walk("dependent")


def create_problem(env):
    policies = env.behaviour_policy, env.target_policy
    return fh.dp.PredictionProblem(env, *policies, discount=env.discount)


def get_dense_chain(env, policy):
    probs = policy[..., None] * env.probs
    successors = np.eye(env.num_states)[env.next_states]
    matrix = np.einsum("sao,saon->sn", probs * ~env.terminated, successors)
    return matrix, (probs * env.rewards).sum((1, 2))


@pytest.mark.parametrize(
    ("env", "visits"),
    [
        (fh.envs.off_policy_walk(), [1, 2, 3, 2, 1]),
        (COLLISION, [2, 4, 6, 8, 8, 4, 2, 1]),
        (fh.envs.baird(), [1] * 7),
        (fh.envs.theta_two_theta(), [1, 1]),
    ],
)
def test_state_distributions_of_the_tasks(env, visits):
    actual = fh.dp.compute_state_distribution(env, env.behaviour_policy)
    np.testing.assert_allclose(actual, np.divide(visits, sum(visits)))


@pytest.mark.parametrize("seed", range(40))
def test_state_distribution_is_the_time_average_of_any_chain(seed):
    """Sparse random chains have transient states, periods, resets and several closed sets."""
    rng, shape = np.random.default_rng(seed), (7, 1, 2)
    probs = np.where(rng.random((7, 1, 1)) < 0.6, [1.0, 0.0], rng.dirichlet([3, 3], shape[:2]))
    start = np.r_[rng.dirichlet([3, 3, 3]), np.zeros(4)]
    env = fh.envs.from_outcomes(
        probs, rng.integers(7, size=shape), 1.0, rng.random(shape) < 0.1, start=start
    )
    matrix, _ = get_dense_chain(env, policy := np.ones((7, 1)))
    lazy_chain = (np.eye(7) + matrix + np.outer(1 - matrix.sum(1), start)) / 2
    expected = start @ np.linalg.matrix_power(lazy_chain, 2**20)
    np.testing.assert_allclose(fh.dp.compute_state_distribution(env, policy), expected, atol=1e-8)


def test_time_limit_shortens_the_episodes_of_the_state_distribution():
    env = fh.envs.random_walk(5)
    actual = fh.dp.compute_state_distribution(env, fh.uniform_policy(), time_limit=2)
    np.testing.assert_allclose(actual, [0, 0.25, 0.5, 0.25, 0])


def test_errors_and_fixed_points_match_their_matrix_forms():
    rng = np.random.default_rng(0)
    env, discount, trace_decay = make_random_mdp(rng, 6), 0.9, 0.7
    behaviour, target = rng.dirichlet([2, 2], (2, 6))
    problem = fh.dp.PredictionProblem(env, behaviour, target, discount=discount)
    x = rng.normal(size=(6, 3)) @ rng.normal(size=(3, 4))  # rank 3
    values, (matrix, rewards) = x @ rng.normal(size=4), get_dense_chain(env, target)
    matrix, weighted = discount * matrix, x.T * problem.state_distribution
    true_values = np.linalg.solve(np.eye(6) - matrix, rewards)
    inverse = np.linalg.pinv(weighted @ x, rtol=1e-10)
    residual = weighted @ (rewards + matrix @ values - values)
    traces = weighted @ np.linalg.inv(np.eye(6) - trace_decay * matrix)
    heads, head_values = [], np.zeros(6)
    for horizon in range(1, 8):
        head_values = rewards + matrix @ head_values
        if horizon in (1, 4, 7):
            heads.append(inverse @ weighted @ head_values)
            head_values = x @ heads[-1]
    expected = (
        np.sqrt(problem.state_distribution @ (values - true_values) ** 2),
        np.sqrt(residual @ inverse @ residual),
        inverse @ weighted @ true_values,
        np.linalg.pinv(traces @ (x - matrix @ x), rtol=1e-10) @ traces @ rewards,
        np.column_stack(heads),
    )

    def compute_all(values, x):
        return (
            problem.compute_value_error(values),
            problem.compute_projected_bellman_error(values, x),
            problem.compute_best_fit(x),
            problem.compute_td_fixed_point(x, trace_decay),
            problem.compute_horizon_fixed_points(x, horizon=7, n=3),
        )

    for function in (compute_all, jax.jit(compute_all)):
        for actual, reference in zip(function(values, x), expected, strict=True):
            np.testing.assert_allclose(actual, reference, atol=1e-9)


@pytest.fixture(scope="module")
def collision_features():
    keys = jax.random.split(jax.random.key(0), 400)
    return np.asarray(jax.jit(jax.vmap(COLLISION.sample_features))(keys))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-2)])
def test_traced_pseudoinverse_finds_the_rank(dtype, tolerance, collision_features):
    scaled = np.sqrt(create_problem(COLLISION).state_distribution)[:, None] * collision_features
    assert len(np.unique(np.linalg.matrix_rank(scaled))) > 1
    actual = jax.jit(jax.vmap(compute_pseudoinverse))(scaled.astype(dtype))
    np.testing.assert_allclose(actual, np.linalg.pinv(scaled, rtol=1e-10), atol=tolerance)


def test_collision_limits_match_those_of_the_published_features(collision_features):
    """The expected errors are means over 50 other feature sets from the same distribution."""
    problem = create_problem(COLLISION)

    def compute_limits(x):
        heads = problem.compute_horizon_fixed_points(x, horizon=128)[:, [7, 15, 31, 127]]
        weights = problem.compute_best_fit(x), problem.compute_td_fixed_point(x), *heads.T
        return [problem.compute_value_error(x @ w) for w in weights]

    errors = np.array([compute_limits(x) for x in collision_features])
    standard_error = stats.sem(errors) * np.sqrt(1 + len(errors) / 50)
    expected = [0.071, 0.306, 0.397, 0.325, 0.308, 0.306]
    np.testing.assert_array_less(abs(errors.mean(0) - expected), 3 * standard_error)
    assert problem.compute_value_error(np.zeros(8)) == pytest.approx(0.689, abs=5e-4)


def enumerate_episodes(env, time_limit):
    """Yield the probability and the (state, ratio, reward, next state or None) of each episode."""
    pending = [(p, s, []) for p, s in zip(env.start_probs, env.start_states, strict=True)]
    for prob, state, steps in pending:
        if state is None or len(steps) == time_limit:
            yield prob, steps
            continue
        for action, mu in enumerate(env.behaviour_policy[state]):
            index = state, action, 0  # the environment is deterministic
            next_state = None if env.terminated[index] else env.next_states[index]
            step = state, env.target_policy[state, action] / mu, env.rewards[index], next_state
            pending.append((prob * mu, next_state, [*steps, step]))


@pytest.mark.parametrize("trace_decay", [0.0, 0.8, 1.0])
def test_td_fixed_point_ends_traces_at_the_time_limit(trace_decay):
    policies = WALK.behaviour_policy, WALK.target_policy
    problem = fh.dp.PredictionProblem(WALK, *policies, discount=0.9, time_limit=4)
    x, total = WALK.features, np.zeros(3)
    values = x @ problem.compute_td_fixed_point(x, trace_decay)
    for prob, steps in enumerate_episodes(WALK, 4):
        trace = np.zeros(3)
        for state, ratio, reward, next_state in steps:
            trace = ratio * (0.9 * trace_decay * trace + x[state])
            bootstrap = 0 if next_state is None else 0.9 * values[next_state]
            total += prob * trace * (reward + bootstrap - values[state])
    np.testing.assert_allclose(total, 0, atol=1e-12)


@pytest.mark.slow
def test_n_step_learner_converges_to_the_horizon_fixed_points_under_a_time_limit():
    policies, x = (WALK.behaviour_policy, WALK.target_policy), WALK.features
    learner = fh.fhtd(fh.linear(3, features=x), horizon=5, n=3, step_size=fh.inverse_time(0.1, 500))
    trial = fh.Trial(WALK, learner, *policies, {"weights": lambda p: p.weights}, time_limit=5)
    weights = sweep(lambda: trial, seeds=40, steps=50_000, record_every=50_000)["weights"]
    problem = fh.dp.PredictionProblem(WALK, *policies, discount=1.0, time_limit=5)
    expected = problem.compute_horizon_fixed_points(x, horizon=5, n=3)
    assert_mean_is(weights.isel(step=-1), expected)
    with pytest.raises(ValueError, match="time_limit=5 is less than the 6 rewards"):
        problem.compute_horizon_fixed_points(x, horizon=6, n=6)


def test_td_fixed_point_gives_no_value_to_a_state_that_is_only_a_successor():
    env = fh.envs.boyan_chain()
    problem = fh.dp.PredictionProblem(env, env.behaviour_policy, discount=1.0, time_limit=1)
    np.testing.assert_allclose(problem.compute_td_fixed_point(np.eye(13)), -3 * np.eye(13)[0])


def test_td_fixed_point_that_does_not_exist_raises_or_is_nan():
    env = dataclasses.replace(BAIRD, rewards=BAIRD.rewards + 1)
    problem = fh.dp.PredictionProblem(env, env.behaviour_policy, env.target_policy, discount=1.0)
    with pytest.raises(ValueError, match="TD has no fixed point"):
        problem.compute_td_fixed_point(env.features)
    assert np.isnan(jax.jit(problem.compute_td_fixed_point)(env.features)).all()


def test_bad_arguments_raise_errors():
    problem = create_problem(COLLISION)
    with pytest.raises(ValueError, match="num_states=3 and the environment has 8"):
        problem.create_recorders(fh.td(fh.tabular(3), step_size=0.1, discount=0.9))
    with pytest.raises(ValueError, match=r"values must have shape \(8,\)"):
        problem.compute_value_error(np.zeros((8, 1)))
    with pytest.raises(ValueError, match=r"features must be \[8 states, m\]"):
        problem.compute_td_fixed_point(np.ones((6, 8)))
    learner = fh.q_learning(fh.tabular(8, 2), step_size=0.1, discount=0.9)
    with pytest.raises(ValueError, match="need state values"):
        jax.eval_shape(
            lambda key: problem.create_recorders(learner)["rmsve"](learner.init(key, 0)),
            jax.random.key(0),
        )
