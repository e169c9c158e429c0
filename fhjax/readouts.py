"""Compute per-step predictions and weighted sums from the values of consecutive horizons.

`values` has the horizon on its first axis, as `predict` and `fhjax.dp` return it. The results are
expected signals only if every horizon evaluates the same policy, which optimal values do not.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from fhjax._core.formatting import describe_value
from fhjax._core.validation import is_traced, validate_float, validate_int
from fhjax.types import Params, Scalar

__all__ = ["geometric", "hyperbolic", "per_step", "weighted", "window"]


def per_step(
    values: Float[ArrayLike, "K *rest"],
    *,
    discount: Scalar = 1.0,
    horizons: Sequence[int] | None = None,
) -> Float[np.ndarray | Array, "H *rest"]:
    """Compute the expected signal at each future step from the differences between horizons.

    With V^0 = 0 (De Asis et al., https://arxiv.org/abs/1909.03906):

        E[R_(t+h)] = (V^h - V^(h-1)) / discount^(h-1)

    Args:
        values: Shape [K, ...], with one row per horizon.
        discount: The discount factor that `values` was computed with, in (0, 1].
        horizons: The horizon of each row, by default 1 to K. If it skips horizons, the steps
            between two of them all get the discount-weighted mean of their signals.

    Returns:
        Shape [H, ...], where H is the longest horizon. Row 0 is the next step.

    Examples:
        >>> import fhjax as fh
        >>> fh.per_step([1.0, 1.0, 4.0])
        array([1., 0., 3.])
    """
    xp = jax.numpy if isinstance(values, jax.Array) or is_traced(discount) else np
    if isinstance(values, Params) or not (stack := xp.asarray(values)).ndim:
        raise ValueError(
            "values must have a leading horizon axis, as learner.predict(params, obs) returns, not "
            + describe_value(values)
        )
    ends = np.arange(1, len(stack) + 1) if horizons is None else np.array(horizons)
    if ends.shape != stack.shape[:1] or ends.dtype.kind != "i" or min(np.diff(np.r_[0, ends])) < 1:
        raise ValueError(f"horizons must be {len(stack)} increasing positive integers, not {ends}")
    if not is_traced(discount := validate_float("discount", discount, 0, 1)) and not discount:
        raise ValueError("discount must be positive: at 0, values do not depend on later steps")
    rows = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
    scales = xp.asarray(discount ** np.arange(ends[-1]))
    if len(rows) > len(ends):
        scales = (rows[:, None] == rows) @ scales
    differences = xp.diff(stack, axis=0, prepend=0 * stack[:1])
    return (differences[rows].T / scales).T


def weighted(
    values: Float[ArrayLike, "K *rest"],
    weights: Float[ArrayLike, "*filters L"],
    *,
    discount: Scalar = 1.0,
    horizons: Sequence[int] | None = None,
) -> Float[np.ndarray | Array, "..."]:
    """Compute a weighted sum of the expected signals at future steps.

        sum_k weights[k] * E[R_(t+1+k)]

    Args:
        values: Shape [K, ...], with one row per horizon.
        weights: The taps [L] of a finite impulse response filter, or a bank of filters [F, L]. L is
            at most the longest horizon.
        discount: The discount factor that `values` was computed with, in (0, 1].
        horizons: The horizon of each row, by default 1 to K. If it skips horizons, the steps
            between two of them all get the discount-weighted mean of their signals.

    Returns:
        The shape of `values` without its first axis, preceded by [F] for a bank of filters.

    Examples:
        >>> import fhjax as fh
        >>> float(fh.readouts.weighted([1.0, 1.0, 4.0], fh.readouts.window(2, 3)))
        3.0
    """
    steps, shape = per_step(values, discount=discount, horizons=horizons), np.shape(weights)
    if not shape or shape[-1] > len(steps):
        raise ValueError(f"weights has shape {shape}, expected a last axis of at most {len(steps)}")
    xp = jax.numpy if isinstance(steps, jax.Array) or is_traced(weights) else np
    return xp.tensordot(xp.asarray(weights, steps.dtype), steps[: shape[-1]], axes=1)


def window(first: int, last: int) -> Float[np.ndarray, " last"]:
    """Return weights that sum the future steps `first` to `last`, inclusive.

    Args:
        first: First step of the window. The next step is 1.
        last: Last step of the window, at least `first`.

    Returns:
        Shape [last], with 1 inside the window and 0 before it.
    """
    first = validate_int("first", first)
    return 1.0 * (np.arange(1, validate_int("last", last, first) + 1) >= first)


def geometric(discount: Scalar, length: int) -> Float[np.ndarray | Array, " length"]:
    """Return the weights of exponential discounting, `discount ** k` for k = 0, 1, ...

    Args:
        discount: Discount factor in [0, 1].
        length: Number of weights.

    Returns:
        Shape [length].
    """
    return validate_float("discount", discount, 0, 1) ** np.arange(validate_int("length", length))


def hyperbolic(rate: Scalar, length: int) -> Float[np.ndarray | Array, " length"]:
    """Return the weights of hyperbolic discounting, `1 / (1 + rate * k)` for k = 0, 1, ...

    Args:
        rate: Discount rate, at least 0.
        length: Number of weights.

    Returns:
        Shape [length].
    """
    return 1 / (1 + validate_float("rate", rate, 0) * np.arange(validate_int("length", length)))
