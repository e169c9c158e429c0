"""Every learner, compared after each transition with a NumPy implementation."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax

import fhjax as fh
from tests.support import learner_cases
from tests.support.helpers import mark_slow
from tests.support.learner_cases import (
    CONFORMANCE_LEARNERS,
    EDGE_CASES,
    LEARNERS,
    OFF_POLICY_VARIANTS,
    SAME_CLASS_LEARNERS,
    VISIT_COUNTERS,
    A,
    S,
    compute_predictions,
    parametrize_cases,
    stack_episodes,
)

KEY = jax.random.key(0)
EPISODES = learner_cases.make_episodes(0)
STEPS, STATES = stack_episodes(EPISODES), np.arange(S)


def assert_matches_reference(case, representation, episodes=EPISODES):
    values, x, initial, observations = representation
    actual = compute_predictions(
        case.make_learner(values), stack_episodes(episodes, observations), observations
    )
    features = [[x(s, a) for a in range(case.num_actions or 1)] for s in range(len(observations))]
    expected = np.einsum(
        "tkm,sam->tska", case.compute_reference_weights(x, initial, episodes), features
    )
    assert abs(expected[-1] - expected[0]).max() > 0.01
    np.testing.assert_allclose(actual, expected.reshape(actual.shape), rtol=0, atol=1e-10)


REPRESENTATIONS = {
    "table": learner_cases.make_table,
    "dense": learner_cases.make_dense,
    "sparse": learner_cases.make_sparse,
    "shared": learner_cases.make_shared,
    "tiles": learner_cases.make_tiles,
    "network": learner_cases.make_network,
}
# Every learner is quick on a table, and these on another representation too.
QUICK_PAIRS = {
    ("fhtd_lambda-horizon=4-trace_decay=0.7", "dense"),
    ("fhtd-horizon=8-n=3", "sparse"),
    ("fhq-horizon=4", "shared"),
    ("sarsa_lambda-trace_decay=0.7", "tiles"),
    ("fhq-horizon=4", "network"),
}


def is_tested(case, name):
    if any(case is other for other in SAME_CLASS_LEARNERS):
        return name in ("table", "dense" if case.constructor is fh.gtd2 else "sparse")
    if name == "network" and case.constructor is fh.tdrc:
        return False
    if name == "shared":
        return case.num_actions is not None
    return name in ("table", "sparse") or np.ndim(case.policy) == 0  # a policy table needs indices


@pytest.mark.parametrize(
    ("case", "make_representation"),
    [
        (pytest.param if name == "table" or (case.name, name) in QUICK_PAIRS else mark_slow)(
            case, make_representation, id=f"{case.name}-{name}"
        )
        for case in CONFORMANCE_LEARNERS
        for name, make_representation in REPRESENTATIONS.items()
        if is_tested(case, name)
    ],
)
def test_learner_matches_reference(case, make_representation):
    assert_matches_reference(case, make_representation(case.num_actions))


@parametrize_cases(
    EDGE_CASES + VISIT_COUNTERS + OFF_POLICY_VARIANTS,
    quick=["fhq-horizon=1", "fhtd-horizon=3-n=5", "monte_carlo-step_size=1/N-first_visit=True"],
)
def test_edge_case_matches_reference(case):
    assert_matches_reference(case, learner_cases.make_table(case.num_actions))


@parametrize_cases(
    [case for case in LEARNERS if np.ndim(case.policy) == 0], quick=["fhq-horizon=4"]
)
def test_learner_matches_reference_with_one_state_and_one_action(case, monkeypatch):
    monkeypatch.setattr(learner_cases, "A", 1)
    values = fh.tabular(1, case.num_actions)
    representation = learner_cases.RepresentationCase(
        values, lambda s, a: np.ones(1), np.zeros(1), np.arange(1)
    )
    assert_matches_reference(case, representation, learner_cases.make_episodes(1, 1, 1))


@parametrize_cases(
    CONFORMANCE_LEARNERS + VISIT_COUNTERS, quick=["fhq-horizon=4", "fhtd-horizon=8-n=3"]
)
def test_padded_batch_matches_unbatched_updates(case):
    learner = case.make_learner(fh.tabular(S, case.num_actions))
    expected = compute_predictions(learner, STEPS, STATES)
    # Each row has the same transitions, with inactive ones inserted at different indices.
    active = np.random.default_rng(0).permuted(
        np.tile(np.arange(99) < len(expected), (3, 1)), axis=1
    )
    order = np.where(active, active.cumsum(1) - 1, np.arange(99) % len(expected))
    padded = jax.tree.map(lambda leaf: leaf[order], STEPS)
    actual = jax.vmap(lambda steps, mask: compute_predictions(learner, steps, STATES, mask))(
        padded, active
    )
    np.testing.assert_allclose(
        actual[active].reshape(3, *expected.shape), [expected] * 3, atol=1e-10
    )


@pytest.mark.parametrize(
    ("constructor", "compute_error"),
    [
        (
            fh.sarsa,
            lambda q, t, discount, next_q: rlax.sarsa(
                q, t.action, t.reward, discount, next_q, t.next_action
            ),
        ),
        (
            fh.q_learning,
            lambda q, t, discount, next_q: rlax.q_learning(q, t.action, t.reward, discount, next_q),
        ),
        (
            lambda *args, **kwargs: fh.expected_sarsa(*args, **kwargs, policy=learner_cases.POLICY),
            lambda q, t, discount, next_q: rlax.expected_sarsa(
                q, t.action, t.reward, discount, next_q, learner_cases.POLICY[t.next_obs]
            ),
        ),
        (
            fh.td,
            lambda v, t, discount, next_v: (
                t.ratio * rlax.td_learning(v, t.reward, discount, next_v)
            ),
        ),
    ],
)
def test_classic_learners_match_rlax_when_called_eagerly(constructor, compute_error):
    learner = constructor(
        fh.tabular(S, None if constructor is fh.td else A), step_size=0.2, discount=0.9
    )
    params = learner.init(KEY, 0)
    table = np.zeros(params.weights.shape[:-1])
    for step in (step for episode in EPISODES for step in episode):
        params = learner.update(params, step)
        discount, entry = 0.9 * (not step.terminated), (step.obs, step.action)[: table.ndim]
        table[entry] += 0.2 * compute_error(table[step.obs], step, discount, table[step.next_obs])
        np.testing.assert_allclose(params.weights[..., 0], table, atol=1e-10)


@pytest.mark.parametrize(
    "make_representation",
    [learner_cases.make_table, learner_cases.make_sparse, learner_cases.make_tiles],
)
def test_a_trace_update_has_no_elementwise_pass_over_the_weights_on_a_tpu(make_representation):
    values, _, _, observations = make_representation(A)
    learner = fh.fhq_lambda(values, horizon=7, step_size=0.1, trace_decay=0.5)
    params, step = (
        learner.init(KEY, observations[0]),
        fh.Transition(observations[0], 0, 1.0, observations[1], False),
    )
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 11), (params, step))
    module = jax.export.export(jax.jit(jax.vmap(learner.update)), platforms=["tpu"])(
        *batch
    ).mlir_module()
    weights_type = "tensor<{}xf64>".format("x".join(map(str, batch[0].weights.shape)))
    elementwise = re.findall(
        rf"stablehlo\.(\w+) .* {weights_type}(?: loc.*)?$", module, re.MULTILINE
    )
    assert f"-> {weights_type}" in module
    assert not {"add", "select", "broadcast_in_dim"} & set(elementwise)


def test_n_step_learns_every_nth_horizon_from_the_longest():
    learner = fh.fhtd(fh.linear(256), horizon=10, n=3, step_size=0.1)
    assert learner.horizons == (1, 4, 7, 10)
    assert learner.init(KEY, jnp.zeros(256)).weights.size == 4 * 256


@pytest.mark.parametrize("schedule", [fh.inverse_time(), lambda count: 1 / (count + 1.0)])
def test_inverse_time_step_size_computes_the_mean(schedule):
    learner = fh.fhtd(fh.tabular(1), horizon=1, step_size=schedule)
    steps = STEPS._replace(obs=0 * STEPS.obs, next_obs=0 * STEPS.obs, ratio=0 * STEPS.ratio + 1)
    assert compute_predictions(learner, steps, np.arange(1))[-1] == pytest.approx(
        STEPS.reward.mean()
    )


def test_a_delayed_update_evaluates_the_schedule_at_update_time():
    schedule = optax.piecewise_constant_schedule(1.0, {2: 0.5})
    learner = fh.fhmc(fh.tabular(1), horizon=3, step_size=schedule)
    params = learner.init(KEY, 0)
    for _ in range(3):
        params = learner.update(params, fh.Transition(0, 0, 1.0, 0, False))
    assert learner.predict(params, 0) == 1.5


def test_monte_carlo_gives_nan_or_raises_if_an_episode_exceeds_capacity():
    learner = fh.monte_carlo(fh.tabular(S), step_size=0.1, discount=1.0, capacity=11)
    assert np.isnan(compute_predictions(learner, STEPS, STATES)[-1]).any()
    params = learner.init(KEY, 0)
    with pytest.raises(ValueError, match="over 11 steps long"):
        for step in EPISODES[1]:
            params = learner.update(params, step)


V, Q = fh.tabular(S), fh.tabular(S, A)
FIXED, CLASSIC = {"horizon": 3, "step_size": 0.1}, {"step_size": 0.1, "discount": 0.9}


def update_once(learner, first_obs=0, **changes):
    return learner.update(
        learner.init(KEY, first_obs), fh.Transition(0, 0, 1.0, 1, False)._replace(**changes)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fh.fhtd(V, horizon=0, step_size=0.1), "horizon must be a whole number"),
        (lambda: fh.fhtd(V, horizon=2.5, step_size=0.1), "horizon must be a whole number"),
        (lambda: fh.fhtd(V, **FIXED, n=0), "n must be a whole number"),
        (lambda: fh.fhtd(V, horizon=3, step_size=np.nan), "step_size must be a finite number"),
        (lambda: fh.fhtd(V, **FIXED, discount=1.5), "discount must be"),
        (lambda: fh.fhtd(Q, **FIXED), "needs state values"),
        (lambda: fh.fhq(V, **FIXED), "needs action values"),
        (lambda: fh.fhq(Q, **FIXED, n=2), "fhq_uncorrected"),
        (lambda: fh.fhq_lambda(Q, **FIXED, trace_decay=1.1), "trace_decay must be"),
        (
            lambda: fh.fhtb_lambda(
                Q, **FIXED, trace_decay=0, policy=learner_cases.POLICY_PER_HORIZON
            ),
            "3 such",
        ),
        (lambda: fh.monte_carlo(fh.linear(2), **CLASSIC, first_visit=True), "need tabular"),
        (lambda: update_once(fh.td(V, **CLASSIC), obs=S), "outside the range"),
        (lambda: update_once(fh.td(V, **CLASSIC, n=2), next_obs=-1), "outside the range"),
        (lambda: update_once(fh.fhq(Q, **FIXED), action=A), "outside the range"),
        (lambda: update_once(fh.fhq(Q, **FIXED), reward=np.ones(3)), "one transition"),
        (lambda: update_once(fh.sarsa(Q, **CLASSIC)), "next_action"),
        (lambda: update_once(fh.expected_sarsa(Q, **CLASSIC)), "policy="),
        (lambda: update_once(fh.td(fh.linear(2), **CLASSIC), np.ones(3)), "features of shape"),
        (
            lambda: update_once(
                fh.td(fh.linear(1), **CLASSIC, n=2),
                np.ones(1, int),
                obs=np.ones(1),
                next_obs=np.ones(1),
            ),
            "float64 cannot be stored as int64",
        ),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
