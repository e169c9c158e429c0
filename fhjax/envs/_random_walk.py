"""The random walk (Sutton and Barto, 2018, examples 6.2 and 7.1)."""

import numpy as np

from fhjax._core.validation import check_fits_in_memory, validate_float, validate_int
from fhjax.envs.finite import FiniteMDP, from_outcomes
from fhjax.types import Scalar


def random_walk(num_states: int = 5, left_reward: Scalar = 0.0) -> FiniteMDP:
    """Create a chain of states that starts in the middle and terminates at either end.

    Action 0 moves left and action 1 right. The reward is 1 at the right exit, `left_reward` at the
    left exit and 0 elsewhere. The exits are not states: the last step observes the end state again.

    Args:
        num_states: Length of the chain.
        left_reward: Reward at the left exit. The textbook's 19-state walk uses -1.

    Returns:
        A finite MDP with 2 actions.

    Examples:
        >>> import fhjax as fh
        >>> env = fh.envs.random_walk(3)
        >>> fh.dp.state_values(env, fh.uniform_policy(), horizon=None).round(2)
        array([[0.25, 0.5 , 0.75]])
    """
    num_states = validate_int("num_states", num_states)
    check_fits_in_memory("random_walk", 200 * num_states, "lower num_states")
    next_states = (np.arange(num_states)[:, None] + [-1, 1])[..., None]
    exits_left, exits_right = next_states < 0, next_states >= num_states
    return from_outcomes(
        probs=np.ones(next_states.shape),
        next_states=next_states.clip(0, num_states - 1),
        rewards=validate_float("left_reward", left_reward) * exits_left + exits_right,
        terminated=exits_left | exits_right,
        start=num_states // 2,
    )
