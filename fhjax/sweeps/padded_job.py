"""Run a learner of horizon H as the first H heads of a longer one, so that H is data.

No head learns from a longer one, so the first H heads have the same values. The others are never
read, and everything whose shape depends on H is computed at that shape, in a branch for each H.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from fhjax._core.barriers import optimization_barrier
from fhjax._core.jaxprs import trace_closure
from fhjax._core.pytree import StaticCallable
from fhjax.learners.base import Learner
from fhjax.learners.heads import HeadSelector
from fhjax.loop.budget import Budget
from fhjax.loop.run_loop import Run, RunLoop, RunState
from fhjax.loop.value_error import ErrorScorer
from fhjax.records import call_recorders
from fhjax.resolved_trial import ResolvedTrial
from fhjax.sweeps.jobs import Job
from fhjax.types import Index, Key, LearnerSpec, Obs, Params

type _Outputs = dict[str, Array]


class Member(NamedTuple):
    """A horizon that shares a padded job, with its recorders or the builder of its trial."""

    horizon: int
    record: dict[str, StaticCallable] | StaticCallable


class PaddedJob(NamedTuple):
    """A `Job` that runs at a shorter horizon than its learner's.

    Attributes:
        job: It has the structure of the longest member, and this point's floats and arrays.
        horizon: This point's horizon.
        member_index: This point's index in `members`.
        members: Empty if the trials have neither recorders nor exact values.
    """

    job: Job
    horizon: float
    member_index: float
    members: tuple[Member, ...]

    def make_loop(self, key: Key, budget: Budget) -> RunLoop:
        return _PaddedLoop(key, self, budget)


def resize_trial(trial: ResolvedTrial, horizon: int) -> ResolvedTrial:
    """Return `trial` with another horizon, and with no recorders."""
    learner: Any = trial.learner
    learner = dataclasses.replace(
        learner, heads=dataclasses.replace(learner.heads, horizon=horizon)
    )
    return dataclasses.replace(trial, learner=learner, record={})


class _PaddedLearner:
    """Row k of its predictions is horizon `min(k + 1, horizon)`, so the last row is `horizon`."""

    def __init__(self, learner: Learner, horizon: Int[Array, ""]) -> None:
        selector = HeadSelector(None, horizon - 1)  # type: ignore[arg-type]

        def is_selector(node: object) -> bool:
            return isinstance(node, HeadSelector)

        def predict_row(params: Params, obs: Obs, row: Index) -> Array:
            return learner.spec.predict_row(params, obs, jnp.minimum(row, horizon - 1))  # type: ignore[misc]

        learner = jax.tree.map(
            lambda node: selector if is_selector(node) else node, learner, is_leaf=is_selector
        )
        self._learner, self._rows = learner, jnp.minimum(jnp.arange(learner.num_heads), horizon - 1)
        self.init, self.update, self.discount = learner.init, learner.update, learner.discount
        self.spec: LearnerSpec = learner.spec._replace(
            horizons=self._rows + 1,  # type: ignore[arg-type]
            predict_row=predict_row,
            get_action_values=functools.partial(predict_row, row=horizon - 1),
        )

    def predict(self, params: Params, obs: Obs) -> Float[Array, "K *A"]:
        return self._learner.predict(params, obs)[self._rows]


class _MemberSwitch:
    """Calls the recorders and the `ErrorScorer` of a run's own horizon, on its own heads."""

    def __init__(self, padded: PaddedJob, trial: ResolvedTrial) -> None:
        self._trial, self._exact = trial, padded.job.exact
        self._index = jnp.asarray(padded.member_index).astype(jnp.int32)
        self._horizons = [member.horizon for member in padded.members]
        self._recorders = [
            record(**padded.job.floats).record if callable(record) else record
            for _, record in (padded.members if trial.record else ())
        ]

    def call_recorder(self, name: str, params: Params, key: Key) -> Array | _Outputs:
        def call(index: int, params: Params) -> _Outputs:
            return call_recorders({name: self._recorders[index][name]}, params, lambda _: key, ())

        values = self._call_member(call, params)
        return values.get(name, {k.removeprefix(f"{name}_"): x for k, x in values.items()})

    def compute_value_error(self, params: Params) -> Float[Array, ""]:
        return self._call_scorer(ErrorScorer.compute_value_error, params)

    def compute_horizon_errors(self, params: Params) -> Float[Array, " K"]:
        return self._call_scorer(ErrorScorer.compute_horizon_errors, params)

    def _call_scorer(self, method: Callable[[ErrorScorer, Params], Any], params: Params) -> Array:
        def call(index: int, params: Params) -> _Outputs:
            horizon = self._horizons[index]
            exact = optimization_barrier(self._exact[:horizon])  # type: ignore[index]
            return {"error": method(ErrorScorer(resize_trial(self._trial, horizon), exact), params)}

        return self._call_member(call, params)["error"]

    def _call_member(self, function: Callable[[int, Params], _Outputs], params: Params) -> _Outputs:
        """Return `function(member_index, params)`, with the params of that member's horizon."""

        def call(index: int) -> _Outputs:
            # Without the barrier, XLA could fuse the slice into a sum and change its order.
            weights = optimization_barrier(params.weights[..., : self._horizons[index]])
            return function(index, params._replace(weights=weights))

        closures = [trace_closure(functools.partial(call, i)) for i in range(len(self._horizons))]
        layouts = [jax.tree.unflatten(c.output_tree, c.jaxpr.out_avals) for c in closures]
        shapes = _merge_shapes(layouts)
        branches = [functools.partial(_call_and_pad, closure, shapes) for closure in closures]
        return lax.switch(self._index, branches)


class _PaddedLoop(RunLoop):
    """Its outputs are those of the unpadded run, followed by NaN along each axis."""

    def __init__(self, key: Key, padded: PaddedJob, budget: Budget) -> None:
        trial: Any = padded.job.get_trial()
        self._horizon = jnp.asarray(padded.horizon).astype(jnp.int32)
        switch = _MemberSwitch(padded, trial)
        record = {
            n: StaticCallable(functools.partial(switch.call_recorder, n)) for n in trial.record
        }
        learner = _PaddedLearner(trial.learner, self._horizon)
        super().__init__(
            key, dataclasses.replace(trial, learner=learner, record=record), None, budget
        )
        self._scorer = None if padded.job.exact is None else switch  # type: ignore[assignment]

    def get_result(self, state: RunState) -> Run:
        """The final weights are flat, as `encode_params` would flatten the unpadded ones."""
        run = super().get_result(state._replace(params=self._clear_unused_heads(state.params)))
        weights = state.params.weights
        rows, heads = jnp.divmod(jnp.arange(weights.size, dtype=jnp.int32), self._horizon)
        flat = weights.reshape(-1, weights.shape[-1]).at[rows, heads].get(mode="fill")
        return run._replace(params=state.params._replace(weights=flat))

    def _measure(self, params: Params, *arguments: Any) -> Any:  # type: ignore[override]
        if self.trial.eval_episodes:  # which are skipped if any weight is not finite
            params = self._clear_unused_heads(params)
        return super()._measure(params, *arguments)

    def _clear_unused_heads(self, params: Params) -> Params:
        is_used = jnp.arange(params.weights.shape[-1]) < self._horizon
        return params._replace(weights=jnp.where(is_used, params.weights, 0))


def _merge_shapes(layouts: Sequence[dict[str, Any]]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, output in (item for layout in layouts for item in layout.items()):
        if len(shapes.setdefault(name, output.shape)) != output.ndim:
            raise ValueError(f"the record {name!r} must have as many axes at every setting")
        shapes[name] = tuple(map(max, shapes[name], output.shape))
    return shapes


def _call_and_pad(function: Callable[[], _Outputs], shapes: dict[str, tuple[int, ...]]) -> _Outputs:
    padded = {name: jnp.full(shape, jnp.nan, float) for name, shape in shapes.items()}
    for name, x in function().items():
        padded[name] = lax.dynamic_update_slice(padded[name], x, (0,) * x.ndim)
    return padded
