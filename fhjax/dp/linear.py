"""Expected semi-gradient updates with linear features."""

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from fhjax._core.validation import (
    check_fits_in_memory,
    validate_array,
    validate_float,
    validate_int,
)
from fhjax.dp.model import FixedPolicy, Model
from fhjax.envs.finite import FiniteMDP


def linear_weights(
    env: FiniteMDP,
    policy: FixedPolicy,
    features: Float[ArrayLike, "S m"],
    *,
    horizon: int | None,
    step_size: float,
    sweeps: int,
    discount: float = 1.0,
    initial: Float[ArrayLike, "#m"] = 0.0,
    deepening: bool = False,
) -> Float[np.ndarray, "sweeps+1 m K"]:
    """Evaluate `policy` by expected semi-gradient updates, and return the weights of every sweep.

    With the mean over non-terminal states (De Asis et al., https://arxiv.org/abs/1909.03906):

        w^h <- w^h + step_size * mean_s E[r + discount * w^(h-1) . x(s') - w^h . x(s) | s] x(s)

    Args:
        env: A finite MDP.
        policy: `uniform_policy()` or an [S, A] table of action probabilities.
        features: Shape [S, m]. Row s is x(s).
        horizon: Longest horizon H. None gives semi-gradient TD(0), which bootstraps from itself.
        step_size: Step size, at least 0.
        sweeps: Number of updates of each horizon's weights.
        discount: Discount factor in [0, 1].
        initial: Initial weights of every horizon, a scalar or shape [m].
        deepening: If True, finish all sweeps of horizon h - 1 before starting horizon h.
            Otherwise every sweep updates all horizons.

    Returns:
        Shape [sweeps + 1, m, H], starting with the initial weights. H is 1 if `horizon` is None.
    """
    chain = Model.from_env(env, discount).apply_policy(policy)
    x = validate_array("features", features)
    if x.ndim != 2 or len(x) != env.num_states:
        raise ValueError(f"features must be [{env.num_states} states, m], not of shape {x.shape}")
    if deepening and horizon is None:
        raise ValueError("deepening=True needs a fixed horizon, not horizon=None")
    num_heads = 1 if horizon is None else validate_int("horizon", horizon)
    shape = (validate_int("sweeps", sweeps) + 1, x.shape[1], num_heads)
    check_fits_in_memory("the weights", 8 * np.prod(shape, dtype=float), "lower sweeps")
    mask = ~np.asarray(env.terminal)
    gradients = validate_float("step_size", step_size, 0) * (x.T * mask) / mask.sum()

    def apply_sweep(weights: np.ndarray, next_values: np.ndarray) -> np.ndarray:
        targets = chain.rewards[:, None] + chain.discount * (chain.transition_matrix @ next_values)
        return weights + gradients @ (targets - x @ weights)

    history, base = np.empty(shape), chain.terminal_value[:, None]
    if (start := validate_array("initial", initial)).size not in (1, x.shape[1]):
        raise ValueError(f"initial must be a number or {x.shape[1]} weights, not {start.shape}")
    history[0] = start.reshape(-1, 1)
    if deepening:
        for h in range(num_heads):
            next_values = x @ history[-1, :, h - 1 : h] if h else base
            for i in range(sweeps):
                history[i + 1, :, h : h + 1] = apply_sweep(history[i, :, h : h + 1], next_values)
    else:
        for i, weights in enumerate(history[:-1]):
            values = x @ weights if horizon is None else np.hstack([base, x @ weights[:, :-1]])
            history[i + 1] = apply_sweep(weights, values)
    return history
