"""Learners that evaluate a target policy from another policy's transitions.

In the equations rho is `Transition.ratio`, x and x' are the features of s and s', and x' = 0 at a
termination.
"""

from fhjax._core.validation import validate_float
from fhjax.learners.base import Learner, ValuesLike
from fhjax.learners.chained_td import Chain, ChainedTD
from fhjax.learners.eligibility_traces import EligibilityTrace, needs_trace
from fhjax.learners.emphatic_td import EmphaticTD
from fhjax.learners.gradient_td import GradientTD
from fhjax.learners.heads import FixedHorizon, InfiniteHorizon
from fhjax.learners.horizon_traces import HorizonTrace
from fhjax.learners.n_step import NStep
from fhjax.learners.targets import ClippedStateValue, Retrace, StateValue
from fhjax.types import PolicyLike, Scalar, StepSize


def gtd2(
    values: ValuesLike,
    *,
    step_size: StepSize,
    discount: Scalar,
    secondary_step_ratio: Scalar = 1.0,
    trace_decay: Scalar = 0.0,
) -> Learner:
    """Create a GTD2 learner (Sutton et al., 2009), whose z and h are those of `tdc`.

        lambda = 0:  w <- w + step_size * rho * (h . x) * (x - discount * x')
        lambda > 0:  w <- w + step_size * ((h . x) * x - discount * (1 - lambda) * (h . z) * x')

    These are the two published forms. At lambda = 0 they have the same expected update.

    Args:
        values: From `tabular`, `linear` or `tile_coding`, with no `num_actions`.
        step_size: A number or a schedule.
        discount: The discount factor, from 0 to 1.
        secondary_step_ratio: The step size of h, divided by `step_size`.
        trace_decay: Lambda, from 0 to 1.

    Returns:
        A learner whose `predict` returns shape [1]. `params.weights` holds w as `inner` and h as
        `secondary`.
    """
    parts = values, InfiniteHorizon(), StateValue(), step_size, discount, trace_decay
    return GradientTD(*parts, secondary_step_ratio, is_gtd2=True)


def tdc(
    values: ValuesLike,
    *,
    step_size: StepSize,
    discount: Scalar,
    secondary_step_ratio: Scalar = 1.0,
    trace_decay: Scalar = 0.0,
) -> Learner:
    """Create a TDC learner (Sutton et al., 2009), which with traces is GTD(lambda).

        z <- rho * (discount * lambda * z + x)
        w <- w + step_size * (delta * z - discount * (1 - lambda) * (h . z) * x')
        h <- h + secondary_step_ratio * step_size * (delta * z - (h . x) * x)

    See Sutton and Barto (2018), sections 11.7 and 12.11.

    Args:
        values: From `tabular`, `linear` or `tile_coding`, with no `num_actions`.
        step_size: A number or a schedule.
        discount: The discount factor, from 0 to 1.
        secondary_step_ratio: The step size of h, divided by `step_size`.
        trace_decay: Lambda, from 0 to 1.

    Returns:
        A learner whose `predict` returns shape [1]. `params.weights` holds w as `inner` and h as
        `secondary`.

    Examples:
        >>> import jax, fhjax as fh
        >>> learner = fh.tdc(fh.tabular(2), step_size=0.25, discount=0.9, secondary_step_ratio=2)
        >>> params = learner.init(jax.random.key(0), 0)
        >>> params = learner.update(params, fh.Transition(0, 0, 1.0, 1, False, ratio=2.0))
        >>> params.weights.inner.tolist(), params.weights.secondary.tolist()
        ([[0.5], [0.0]], [[1.0], [0.0]])
    """
    parts = values, InfiniteHorizon(), StateValue(), step_size, discount, trace_decay
    return GradientTD(*parts, secondary_step_ratio)


def tdrc(
    values: ValuesLike,
    *,
    step_size: StepSize,
    discount: Scalar,
    secondary_step_ratio: Scalar = 1.0,
    trace_decay: Scalar = 0.0,
    regularization: Scalar = 1.0,
) -> Learner:
    """Create a TDRC learner (Ghiassian et al., 2020), which is `tdc` with an L2 penalty on h.

        h <- h + secondary_step_ratio * step_size * (delta * z - (h . x) * x - regularization * h)

    Args:
        values: From `tabular`, `linear` or `tile_coding`, with no `num_actions`.
        step_size: A number or a schedule.
        discount: The discount factor, from 0 to 1.
        secondary_step_ratio: The step size of h, divided by `step_size`.
        trace_decay: Lambda, from 0 to 1.
        regularization: Beta. At 0 the learner is TDC, and as it grows the learner approaches TD.

    Returns:
        A learner whose `predict` returns shape [1]. `params.weights` holds w as `inner` and h as
        `secondary`.
    """
    parts = values, InfiniteHorizon(), StateValue(), step_size, discount, trace_decay
    return GradientTD(
        *parts, secondary_step_ratio, validate_float("regularization", regularization)
    )


def emphatic_td(
    values: ValuesLike, *, step_size: StepSize, discount: Scalar, trace_decay: Scalar = 0.0
) -> Learner:
    """Create an Emphatic TD(lambda) learner (Sutton, Mahmood and White, 2016).

        F <- discount * (the previous step's rho) * F + 1,   F = 1 at the start of an episode
        z <- rho * (discount * lambda * z + (lambda + (1 - lambda) * F) * grad V(s))
        w <- w + step_size * delta * z

    See Sutton and Barto (2018), sections 11.8 and 12.11.

    Args:
        values: The representation, such as `tabular(...)`, with no `num_actions`.
        step_size: A number or a schedule. F scales the updates, so it needs a smaller one than TD.
        discount: The discount factor, from 0 to 1.
        trace_decay: Lambda, from 0 to 1.

    Returns:
        A learner whose `predict` returns shape [1].
    """
    return EmphaticTD(values, InfiniteHorizon(), StateValue(), step_size, discount, trace_decay)


def vtrace(
    values: ValuesLike,
    *,
    step_size: StepSize,
    discount: Scalar,
    trace_decay: Scalar = 0.0,
    max_ratio: Scalar = 1.0,
) -> Learner:
    """Create a V-trace learner (Espeholt et al., 2018), which is TD(lambda) with clipped ratios.

        z <- min(rho, max_ratio) * (discount * lambda * z + grad V(s))
        w <- w + step_size * delta * z

    It does not learn the target policy's values, but those of the clipped policy, which is
    proportional to min(pi(a | s), max_ratio * mu(a | s)).

    Args:
        values: The representation, such as `tabular(...)`, with no `num_actions`.
        step_size: A number or a schedule.
        discount: The discount factor, from 0 to 1.
        trace_decay: Lambda, from 0 to 1.
        max_ratio: The limit on each step's ratio, both in the update and in the trace.

    Returns:
        A learner whose `predict` returns shape [1].
    """
    parts = values, InfiniteHorizon(), ClippedStateValue(max_ratio), step_size, discount
    return EligibilityTrace(*parts, trace_decay) if needs_trace(trace_decay) else NStep(*parts)


def fh_vtrace(
    values: ValuesLike,
    *,
    horizon: int,
    step_size: StepSize,
    n: int = 1,
    trace_decay: Scalar = 0.0,
    discount: Scalar = 1.0,
    max_ratio: Scalar = 1.0,
) -> Learner:
    """Create a fixed-horizon V-trace learner: `fhtd` or `fhtd_lambda` with clipped ratios.

        rho = min(pi(a | s) / mu(a | s), max_ratio), at each step

    With n = 1 it learns the values of the clipped policy, as `vtrace` does. With more steps, each
    window of rewards is weighted by the product of its clipped ratios. That is the clipped policy's
    weighting only if the mean clipped ratio is the same in every state and no window terminates.

    Args:
        values: The representation, such as `tabular(...)`, with no `num_actions`.
        horizon: The longest horizon H.
        step_size: A number, an array of shape [K], or a schedule.
        n: The rewards in a sum. Only every n-th horizon is learned, counted down from H.
        trace_decay: Lambda, from 0 to 1. Above 0 it needs n = 1.
        discount: The discount factor, from 0 to 1.
        max_ratio: The limit on each step's ratio.

    Returns:
        A learner whose `predict` returns shape [K].
    """
    parts = values, FixedHorizon(horizon, n), ClippedStateValue(max_ratio), step_size, discount
    if not needs_trace(trace_decay):
        return NStep(*parts)
    if n != 1:
        raise ValueError(
            f"fh_vtrace got n={n} and a trace_decay, but a trace passes through every horizon: "
            "use n=1 or trace_decay=0"
        )
    return HorizonTrace(*parts, trace_decay)


def chained_td(
    values: ValuesLike, *, horizon: int, step_size: StepSize, discount: Scalar
) -> Learner:
    """Create a chained TD learner, which is one-step `fhtd` with a V^0 that is learned.

        delta^0 = r + discount * V^0(s') - V^0(s)
        delta^h = rho * (r + discount * V^(h-1)(s') - V^h(s))
        w^h <- w^h + step_size * delta^h * grad V^h(s)

    V^h is the value of following the target policy for h steps and the behaviour after that. It
    approaches the target policy's value as h grows, and `value_error` compares V^H with that. See
    Schmitt, Shawe-Taylor and van Hasselt (https://arxiv.org/abs/2201.06468).

    Args:
        values: The representation, such as `tabular(...)`, with no `num_actions`.
        horizon: H, the number of steps for which the last head follows the target policy.
        step_size: A number, an array of shape [H + 1], or a schedule.
        discount: The discount factor, from 0 to 1.

    Returns:
        A learner whose `predict` returns shape [H + 1], with V^h in row h.
    """
    return ChainedTD(values, Chain(horizon), StateValue(), step_size, discount)


def retrace(
    values: ValuesLike,
    *,
    step_size: StepSize,
    discount: Scalar,
    trace_decay: Scalar,
    policy: PolicyLike | None = None,
) -> Learner:
    """Create a Retrace(lambda) learner (Munos et al., 2016) of a target policy's action values.

        delta = r + discount * E_pi[Q(s', .)] - Q(s, a)
        z <- discount * lambda * min(1, rho) * z + grad Q(s, a)
        w <- w + step_size * delta * z

    Only the trace is clipped, so on a table the values have no bias.

    Args:
        values: The representation, such as `tabular(...)`, with `num_actions`.
        step_size: A number or a schedule.
        discount: The discount factor, from 0 to 1.
        trace_decay: Lambda, from 0 to 1.
        policy: The target policy. By default it is the trial's target policy, or else its
            behaviour.

    Returns:
        A learner whose `predict` returns shape [1, A].
    """
    return EligibilityTrace(
        values, InfiniteHorizon(), Retrace(policy), step_size, discount, trace_decay
    )


def fh_retrace(
    values: ValuesLike,
    *,
    horizon: int,
    step_size: StepSize,
    trace_decay: Scalar,
    discount: Scalar = 1.0,
    policy: PolicyLike | None = None,
) -> Learner:
    """Create a fixed-horizon Retrace(lambda) learner.

        delta^h = r + discount * E_pi[Q^(h-1)(s', .)] - Q^h(s, a)
        w^(h+i) <- w^(h+i) + step_size * e_i * delta^h * grad Q^(h+i), for each lag i
        e_i = the product of discount * lambda * min(1, rho) over the last i steps

    All horizons evaluate one policy, which reads the longest horizon's values if it reads any.

    Args:
        values: The representation, such as `tabular(...)`, with `num_actions`.
        horizon: The longest horizon H.
        step_size: A number, an array of shape [K], or a schedule.
        trace_decay: Lambda, from 0 to 1.
        discount: The discount factor, from 0 to 1.
        policy: The target policy. By default it is the trial's target policy, or else its
            behaviour.

    Returns:
        A learner whose `predict` returns shape [H, A].
    """
    return HorizonTrace(
        values, FixedHorizon(horizon), Retrace(policy), step_size, discount, trace_decay
    )
