"""Fixed-horizon targets over whole trajectories, for a custom training loop.

Time is the first axis, any batch axes follow, and values have heads on the last. A trajectory may
hold several episodes, and its end counts as a truncation. `next_values[t]` is the value of step
t's true successor: `V(s')`, or for action values the maximum, the mean or the next action's. No
gradient flows through a target.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from fhjax._core.pytree import select_tree
from fhjax._core.validation import validate_int
from fhjax.errors import shift_horizons
from fhjax.types import Scalar

__all__ = ["Targets", "lambda_returns", "n_step"]


class RewardSum(NamedTuple):
    """Over consecutive steps: the discounted reward sum, and the discount and ratio products."""

    total: Any
    discount: Any
    ratio: Any

    def extend(self, later: "RewardSum") -> "RewardSum":
        """These steps followed by `later`. Every n-step sum in fhjax is made by this rule."""
        total = self.total + self.discount * later.total
        return RewardSum(total, self.discount * later.discount, self.ratio * later.ratio)


class Targets(NamedTuple):
    """Regression targets, for the loss `0.5 * sum(weights * (targets - values)**2)`.

    Attributes:
        targets: For each step and head.
        weights: Of the squared errors. They are 0 where a head has no target.
    """

    targets: Float[Array, "T *B K"]
    weights: Float[Array, "T *B K"]


def n_step(
    rewards: Float[ArrayLike, "T *B"],
    next_values: Float[ArrayLike, "T *B K"],
    *,
    terminated: Bool[ArrayLike, "T *B"],
    truncated: Bool[ArrayLike, "T *B"] = False,
    horizon: int,
    n: int,
    discount: Scalar = 1.0,
    ratios: Float[ArrayLike, "T *B"] = 1.0,
    remaining_steps: Int[ArrayLike, "T *B"] | None = None,
) -> Targets:
    """Compute the n-step fixed-horizon targets, for the K = ceil(H / n) horizons H, H - n, ...

        G^h_t = sum_(k < min(h, n)) discount^k r_(t+k) + discount^n V^(h-n)(s_(t+n))

    See De Asis et al. (https://arxiv.org/abs/1909.03906), and Algorithm 3 of De Asis (2019).

    Args:
        rewards: Shape [T, *B].
        next_values: The values of each step's successor, shape [T, *B, K], in ascending horizon.
        terminated: Whether each step ends in a terminal state.
        truncated: Whether each step's episode is cut off after it.
        horizon: The longest horizon H.
        n: The rewards in a sum. Above `horizon` it is taken as `horizon`.
        discount: The discount factor.
        ratios: Each step's importance-sampling ratio.
        remaining_steps: The steps that a time limit or a fixed trajectory length allows after each
            step. Without it, a limit biases the targets toward episodes that terminate.

    Returns:
        Targets and weights of shape [T, *B, K]. A weight is the product of `ratios` over the
        rewards summed. It is 0 where a truncation leaves a head too few rewards, or where the
        limit would have, had the episode not terminated.
    """
    n = min(validate_int("n", n), validate_int("horizon", horizon))
    shortest_span, head_count = (horizon - 1) % n + 1, -(-horizon // n)
    rewards, bootstrap, terminated, ended = _validate_inputs(
        rewards, next_values, terminated, truncated
    )
    message = "next_values needs ceil(horizon / n) heads"
    chex.assert_axis_dimension(bootstrap, -1, head_count, custom_message=message)
    ratios = jnp.broadcast_to(jnp.asarray(ratios, float), rewards.shape)
    step = RewardSum(rewards, jnp.where(terminated, 0, jnp.asarray(discount, float)), ratios)

    def add_reward(_: int, sums: RewardSum) -> RewardSum:
        """A step's sum of m + 1 rewards is its own reward and the next step's sum of m."""
        later = RewardSum(*(jnp.roll(column, -1, 0) for column in sums))
        return step.extend(select_tree(ended, RewardSum(0, 0, terminated), later))

    shortest = lax.fori_loop(1, shortest_span, add_reward, step)
    full = lax.fori_loop(shortest_span, n, add_reward, shortest)
    is_lowest = jnp.arange(head_count) == 0
    sums = select_tree(is_lowest, *jax.tree.map(lambda x: x[..., None], (shortest, full)))
    bootstrap = jnp.where(sums.discount == 0, 0, jnp.roll(bootstrap, 1 - n, 0))
    targets, _, weights = sums.extend(RewardSum(bootstrap, 1, 1))
    if remaining_steps is not None:
        spans = jnp.where(is_lowest, shortest_span, n)
        weights *= jnp.maximum(remaining_steps, 0)[..., None] >= spans - 1
    return lax.stop_gradient(Targets(targets, weights))


def lambda_returns(
    rewards: Float[ArrayLike, "T *B"],
    next_values: Float[ArrayLike, "T *B H"],
    *,
    terminated: Bool[ArrayLike, "T *B"],
    truncated: Bool[ArrayLike, "T *B"] = False,
    trace_decay: Float[ArrayLike, "T *B #H"] | Scalar,
    discount: Scalar = 1.0,
    next_taken: Float[ArrayLike, "T *B H"] | None = None,
) -> Float[Array, "T *B H"]:
    """Compute the fixed-horizon lambda returns, in O(H) a step.

        G^h_t = r_t + discount * (V^(h-1)(s') + lambda * (G^(h-1)_(t+1) - V^(h-1)(s')))

    These are the returns behind Algorithms 4 to 6 of De Asis (2019).

    Args:
        rewards: Shape [T, *B].
        next_values: The values of each step's successor, shape [T, *B, H].
        terminated: Whether each step ends in a terminal state.
        truncated: Whether each step's episode is cut off after it.
        trace_decay: Lambda. Entry t may include each horizon's factor for step t + 1: its ratio,
            whether its action was greedy, or for tree backup that action's probability.
        discount: The discount factor.
        next_taken: For tree backup, the values of the next action, in place of the last V above.

    Returns:
        The returns, shape [T, *B, H].
    """
    rewards, bootstrap, terminated, ended = _validate_inputs(
        rewards, next_values, terminated, truncated
    )
    if jnp.ndim(trace_decay) not in (0, bootstrap.ndim):
        raise ValueError("trace_decay must be one number, or have as many axes as next_values")
    decay = shift_horizons(jnp.broadcast_to(jnp.asarray(trace_decay, float), bootstrap.shape))
    taken = bootstrap if next_taken is None else shift_horizons(jnp.asarray(next_taken, float))
    one_step = rewards[..., None] + jnp.where(terminated[..., None], 0, discount * bootstrap)

    def step_back(later: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        one_step, decay, taken, ended = step
        rest = jnp.where(ended[..., None], 0, discount * decay * (shift_horizons(later) - taken))
        return one_step + rest, one_step + rest

    _, returns = lax.scan(step_back, one_step[-1], (one_step, decay, taken, ended), reverse=True)
    return lax.stop_gradient(returns)


def _validate_inputs(
    rewards: ArrayLike, next_values: ArrayLike, terminated: ArrayLike, truncated: ArrayLike
) -> tuple[Array, Array, Array, Array]:
    """Return the rewards, the values shifted by one head, `terminated`, and the episode ends."""
    rewards, next_values = jnp.asarray(rewards, float), jnp.asarray(next_values, float)
    chex.assert_shape(
        next_values, (*rewards.shape, None), custom_message="next_values needs a last axis of heads"
    )
    chex.assert_rank([terminated, truncated], {0, rewards.ndim})
    terminated = jnp.broadcast_to(jnp.asarray(terminated, bool), rewards.shape)
    ended = (terminated | jnp.asarray(truncated, bool)).at[-1].set(True)
    return rewards, shift_horizons(next_values), terminated, ended
