"""Reference implementations in float64 NumPy, which follow the pseudocode of each algorithm.

`x(s, a)` is a feature vector and `w[h]` is horizon h's weights, with `w[0]` held at zero. The
loops over h run downward, so each error sees the weights from before the step. Each function takes
a list of episodes and yields the weights after every step.
"""

import math
from collections import Counter

import numpy as np


class Problem:
    """The features and settings, and the four targets."""

    def __init__(self, x, num_actions, target, step_size, discount, policy=None):
        self.x, self.actions, self.is_retrace = x, range(num_actions or 0), target == "retrace"
        self.target = "expected" if self.is_retrace else target
        self.step_size, self.discount, self.policy = step_size, discount, policy

    def compute_q(self, w, s):
        return np.array([w @ self.x(s, a) for a in self.actions])

    def compute_probs(self, w, s, h):
        if np.ndim(self.policy) == 0:  # epsilon
            is_greedy = self.compute_q(w, s) == self.compute_q(w, s).max()
            return self.policy / len(is_greedy) + (1 - self.policy) * is_greedy / is_greedy.sum()
        return self.policy[s] if self.policy.ndim == 2 else self.policy[h - 1, s]

    def compute_next_value(self, w, step, policy_w, h=None):
        if step.terminated:
            return 0.0
        if self.target == "state":
            return w @ self.x(step.next_obs, None)
        q = self.compute_q(w, step.next_obs)
        if self.target == "expected":
            return self.compute_probs(policy_w, step.next_obs, h) @ q
        return q[step.next_action] if self.target == "sarsa" else q.max()

    def get_trace_factor(self, w, step, h=None):
        if self.is_retrace:
            return min(1.0, step.ratio)
        if self.target == "greedy":
            return float(
                self.compute_q(w, step.obs)[step.action] == self.compute_q(w, step.obs).max()
            )
        return (
            self.compute_probs(w, step.obs, h)[step.action]
            if self.target == "expected"
            else step.ratio
        )

    def get_first_ratio(self, step):
        return step.ratio if self.target == "state" else 1.0

    def sum_rewards(self, steps):
        """The discounted rewards, and the product of the ratios that apply."""
        later_ratios = [] if self.target == "greedy" else [step.ratio for step in steps[1:]]
        total = sum(self.discount**k * step.reward for k, step in enumerate(steps))
        return total, self.get_first_ratio(steps[0]) * math.prod(later_ratios)


def get_due_windows(episode, t, n):
    """The windows whose first transition is updated at time t, oldest first."""
    is_last = episode[t].terminated or episode[t].truncated
    first_indices = range(t - n + 1, t + 1 if is_last else t - n + 2)
    return [episode[first : t + 1] for first in first_indices if first >= 0]


def run_fixed_horizon_n_step(p, initial, episodes, horizon, n=1):
    """Algorithms 1, 2 and 3."""
    horizons = range(horizon, 0, -n)
    w = {h: initial.copy() for h in horizons}
    for episode in episodes:
        for t, last in enumerate(episode):
            for steps in get_due_windows(episode, t, min(n, horizon)):
                x, policy_w = p.x(steps[0].obs, steps[0].action), w[horizon].copy()
                for h in horizons:
                    if len(steps) < min(h, n) and not last.terminated:
                        continue
                    target, ratio = p.sum_rewards(steps[:h])
                    if h > n:
                        target += p.discount**n * p.compute_next_value(w[h - n], last, policy_w)
                    w[h] += p.step_size * ratio * (target - w[h] @ x) * x
            yield [w[h] for h in reversed(horizons)]


def run_fixed_horizon_lambda(p, initial, episodes, horizon, trace_decay):
    """Algorithms 4, 5 and 6."""
    w = [0 * initial] + [initial.copy() for _ in range(horizon)]
    for episode in episodes:
        xs, pi = [], []
        for t, step in enumerate(episode):
            xs.append(p.x(step.obs, step.action))
            pi.append({h: p.get_trace_factor(w[h], step, h) for h in range(1, horizon + 1)})
            longest_w = w[horizon].copy()
            for h in range(horizon, 0, -1):
                policy_w = longest_w if p.is_retrace else w[h - 1]
                bootstrap = p.compute_next_value(w[h - 1], step, policy_w, h - 1)
                delta = step.reward + p.discount * bootstrap - w[h] @ xs[t]
                e = 1.0
                for i in range(min(horizon - h, t) + 1):
                    ratio = p.get_first_ratio(episode[t - i])
                    w[h + i] += p.step_size * ratio * e * delta * xs[t - i]
                    e *= p.discount * trace_decay * pi[t - i][h + i]
            yield w[1:]


def run_classic_n_step(p, initial, episodes, n=1):
    w = initial.copy()
    for episode in episodes:
        for t, last in enumerate(episode):
            for steps in get_due_windows(episode, t, n):
                x, (target, ratio) = p.x(steps[0].obs, steps[0].action), p.sum_rewards(steps)
                target += p.discount ** len(steps) * p.compute_next_value(w, last, w)
                w += p.step_size * ratio * (target - w @ x) * x
            yield [w]


def run_monte_carlo(p, initial, episodes, first_visit=False):
    w, visits = initial.copy(), Counter()
    for episode in episodes:
        yield from [[w]] * (len(episode) - 1)
        for t, step in enumerate(episode):
            if first_visit and step.obs in [earlier.obs for earlier in episode[:t]]:
                continue
            visits[step.obs] += 1
            alpha = 1 / visits[step.obs] if p.step_size == "1/N" else p.step_size
            x, (target, ratio) = p.x(step.obs, None), p.sum_rewards(episode[t:])
            target += p.discount ** (len(episode) - t) * p.compute_next_value(w, episode[-1], w)
            w += alpha * ratio * (target - w @ x) * x
        yield [w]


def run_classic_lambda(p, initial, episodes, trace_decay=0.0):
    w = initial.copy()
    for episode in episodes:
        z = 0 * w
        for step in episode:
            x = p.x(step.obs, step.action)
            delta = step.reward + p.discount * p.compute_next_value(w, step, w) - w @ x
            z = (
                p.discount * trace_decay * p.get_trace_factor(w, step) * z
                + p.get_first_ratio(step) * x
            )
            w += p.step_size * delta * z
            yield [w]


def get_feature_pair(p, step):
    """x and x', which is 0 at a termination."""
    x = p.x(step.obs, None)
    return x, 0 * x if step.terminated else p.x(step.next_obs, None)


def run_gradient_td(
    p, initial, episodes, is_gtd2, secondary_step_ratio=1.0, trace_decay=0.0, regularization=0.0
):
    """GTD2, TDC and TDRC."""
    w, h, alpha, gamma = initial.copy(), 0 * initial, p.step_size, p.discount
    for episode in episodes:
        z = 0 * w
        for step in episode:
            (x, next_x), rho = get_feature_pair(p, step), step.ratio
            delta = step.reward + gamma * w @ next_x - w @ x
            z = rho * (gamma * trace_decay * z + x)
            next_decay = 0 if step.truncated else trace_decay
            correction = gamma * (1 - next_decay) * (z @ h) * next_x
            if is_gtd2 and trace_decay == 0:
                w = w + alpha * rho * (h @ x) * (x - gamma * next_x)
            elif is_gtd2:
                w = w + alpha * ((h @ x) * x - correction)
            else:
                w = w + alpha * (delta * z - correction)
            h = h + secondary_step_ratio * alpha * (delta * z - (h @ x) * x - regularization * h)
            yield [w]


def run_emphatic_td(p, initial, episodes, trace_decay=0.0):
    w = initial.copy()
    for episode in episodes:
        z, followon, previous_ratio = 0 * w, 0.0, 0.0
        for step in episode:
            x, next_x = get_feature_pair(p, step)
            followon = p.discount * previous_ratio * followon + 1
            emphasis = trace_decay + (1 - trace_decay) * followon
            z = step.ratio * (p.discount * trace_decay * z + emphasis * x)
            w = w + p.step_size * (step.reward + p.discount * w @ next_x - w @ x) * z
            previous_ratio = step.ratio
            yield [w]


def run_chained_td(p, initial, episodes, horizon):
    w = [initial.copy() for _ in range(horizon + 1)]
    for episode in episodes:
        for step in episode:
            x, next_x = get_feature_pair(p, step)
            for h in range(horizon, -1, -1):
                delta = step.reward + p.discount * w[max(h - 1, 0)] @ next_x - w[h] @ x
                w[h] += p.step_size * (step.ratio if h else 1.0) * delta * x
            yield w
