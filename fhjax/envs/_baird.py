"""Baird's counterexample (Baird, 1995), on which off-policy linear TD diverges."""

from typing import ClassVar

import numpy as np
from jaxtyping import Float

from fhjax._core.formatting import format_value
from fhjax._core.pytree import pytree_dataclass
from fhjax.envs.finite import FiniteMDP, from_outcomes


@pytree_dataclass
class Baird(FiniteMDP):
    """Baird's MDP, with the features, policies and weights under which TD(0) diverges.

    Attributes:
        features: One row of 8 features per state.
        behaviour_policy: Takes action 0 with probability 6/7.
        target_policy: Always takes action 1.
        initial_weights: The textbook's initial weight vector.
        discount: The textbook's discount factor.
    """

    features: Float[np.ndarray, "7 8"]
    behaviour_policy: Float[np.ndarray, "7 2"]
    target_policy: Float[np.ndarray, "7 2"]
    initial_weights: Float[np.ndarray, " 8"]
    discount: ClassVar[float] = 0.99

    __repr__ = format_value


def baird() -> Baird:
    """Create Baird's counterexample (Sutton and Barto, 2018, section 11.2).

    Action 0 (dashed) leads to one of states 0 to 5, uniformly, and action 1 (solid) to state 6.
    Every reward is 0, and no episode terminates.

    Returns:
        A finite MDP with 7 states and 2 actions.
    """
    mdp = from_outcomes(
        probs=np.full((7, 2, 6), 1 / 6),
        next_states=np.array([[range(6), [6] * 6]]),
        rewards=0.0,
        start=np.full(7, 1 / 7),
    )
    return Baird(
        **vars(mdp),
        features=np.column_stack([np.diag([2.0] * 6 + [1.0]), [1.0] * 6 + [2.0]]),
        behaviour_policy=np.tile([6 / 7, 1 / 7], (7, 1)),
        target_policy=np.tile([0.0, 1.0], (7, 1)),
        initial_weights=np.array([1.0, 1, 1, 1, 1, 1, 10, 1]),
    )
