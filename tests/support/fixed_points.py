"""The exact limits of the off-policy learners on an episodic MDP, in float64 NumPy."""

import numpy as np

from tests.support.helpers import make_random_mdp

# A problem on which traces, emphasis, clipping and chaining each move the limit by 0.015 or more.
_RNG = np.random.default_rng(11)
ENV = make_random_mdp(_RNG, 4, 3)
BEHAVIOUR, TARGET = np.full((4, 3), 1 / 3), _RNG.permuted(np.tile([0.6, 0.3, 0.1], (4, 1)), axis=1)
FEATURES = np.linalg.qr(np.c_[np.ones(4), _RNG.normal(size=4)])[0]


def get_model(env, action_weights):
    """P [S, S], without the outcomes that terminate, and r [S], for weights [S, A] on actions."""
    probs = action_weights[..., None] * np.asarray(env.probs)
    successors = np.eye(env.num_states)[np.asarray(env.next_states)]
    continues = probs * ~np.asarray(env.terminated)
    return np.einsum("sao,saot->st", continues, successors), (probs * env.rewards).sum((1, 2))


def clip_policy(behaviour, target, max_ratio):
    """mu * min(rho, max_ratio), whose rows sum to 1 only if nothing is clipped."""
    return np.minimum(target, max_ratio * behaviour)


def count_visits(env, behaviour):
    """The expected visits to each state in an episode, from a uniform start."""
    identity = np.eye(env.num_states)
    return np.linalg.solve(identity - get_model(env, behaviour)[0].T, identity.mean(0))


def compute_td_values(
    env, behaviour, target, x, discount, trace_decay=0.0, max_ratio=np.inf, is_emphatic=False
):
    """The values x w at which the expected update `E[delta * z]` is 0."""
    action_weights, identity = clip_policy(behaviour, target, max_ratio), np.eye(len(x))
    (p, r), visits = get_model(env, action_weights), count_visits(env, behaviour)
    if is_emphatic:
        followon = np.linalg.solve(identity - discount * p.T, visits)
        visits = trace_decay * visits + (1 - trace_decay) * followon
    traces = (x.T * visits) @ np.linalg.inv(identity - discount * trace_decay * p)
    a = traces @ (np.diag(action_weights.sum(1)) - discount * p) @ x
    return x @ np.linalg.solve(a, traces @ r)


def compute_chained_values(env, behaviour, target, x, discount, horizon):
    """The behaviour's TD solution, after `horizon` projected backups under the target policy."""
    values = compute_td_values(env, behaviour, behaviour, x, discount)
    (p, r), weighted = get_model(env, target), x.T * count_visits(env, behaviour)
    for _ in range(horizon):
        values = x @ np.linalg.solve(weighted @ x, weighted @ (r + discount * p @ values))
    return values


def compute_clipped_n_step_values(env, behaviour, target, discount, horizon, n, max_ratio):
    """Each tabular head is the mean of its targets, weighted by the product of clipped ratios."""
    probs = clip_policy(behaviour, target, max_ratio)[..., None] * np.asarray(env.probs)
    values = np.zeros(env.num_states)
    for h in range(horizon, 0, -n)[::-1]:
        total, weight = values, np.ones(env.num_states)
        for _ in range(min(h, n)):
            later_weight = np.where(env.terminated, 1, weight[env.next_states])
            later_total = np.where(env.terminated, 0, total[env.next_states])
            total = (probs * (env.rewards * later_weight + discount * later_total)).sum((1, 2))
            weight = (probs * later_weight).sum((1, 2))
        values = total / weight
    return values
