"""A grid point's job: its trial, or a function that builds the trial inside the program."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.tree_util import PyTreeDef
from jaxtyping import Float

from fhjax._core.pytree import (
    StaticCallable,
    Structure,
    TreeData,
    is_built_in,
    make_spec,
    split_tree,
)
from fhjax.execution.trace_digest import TraceDigest, digest_function
from fhjax.loop.budget import Budget
from fhjax.loop.run_loop import Run, RunLoop
from fhjax.resolved_trial import ResolvedTrial
from fhjax.types import Key

type ExactValues = Float[Array, "K S *A"] | None
type Trace = Callable[[Structure], TraceDigest]


class Job(NamedTuple):
    """What a run needs: a trial, or a function that builds it from float settings."""

    trial: ResolvedTrial | StaticCallable
    floats: dict[str, float]
    exact: ExactValues

    def get_trial(self) -> ResolvedTrial:
        return self.trial(**self.floats) if callable(self.trial) else self.trial

    def make_loop(self, key: Key, budget: Budget) -> RunLoop:
        return RunLoop(key, self.get_trial(), self.exact, budget)


def trace_job(structure: Structure, budget: Budget) -> TraceDigest:
    """Trace and hash a run of any job of `structure`."""

    def run(key: Key, data: TreeData) -> Run:
        return structure.fill(data).make_loop(key, budget).run()

    data = [make_spec((), float)] * structure.slots.count(()), structure.array_specs
    return digest_function(run, jax.eval_shape(jax.random.key, 0), data)


class JobDeferrer:
    """Defers the trials that would otherwise need a branch for each value of a float setting.

    Those hold a function or an object that is new at every call of `build_trial`, or a float as
    static data. The decision for a point does not depend on the other points.
    """

    def __init__(self, build_trial: Callable[..., ResolvedTrial], trace: Trace) -> None:
        self._build_trial, self._trace = build_trial, trace
        self._builders: dict[Hashable, StaticCallable | None] = {}

    def defer_job(self, job: Job, settings: Mapping[str, Any]) -> Job:
        """Return a job that builds its trial from traced floats, or else `job`."""
        floats = {name: float(x) for name, x in settings.items() if isinstance(x, float)}
        others = {name: x for name, x in settings.items() if name not in floats}
        structure = split_tree(job.trial)[0]
        if not (floats and structure.has_user_code):
            return job
        identities = frozenset((name, _get_identity(x)) for name, x in others.items())
        if (key := (frozenset(floats), identities)) not in self._builders:
            build = StaticCallable(functools.partial(self._build_trial, **others))
            is_new = (
                _has_static_float(structure.treedef) or split_tree(build(**floats))[0] != structure
            )
            should_defer = is_new and self._can_trace(Job(build, floats, job.exact))
            self._builders[key] = build if should_defer else None
        return Job(builder, floats, job.exact) if (builder := self._builders[key]) else job

    def _can_trace(self, job: Job) -> bool:
        try:
            self._trace(split_tree(job)[0])
        except Exception:  # a real error recurs when the trial itself is traced
            return False
        return True


def _get_identity(value: object) -> object:
    return (type(value), value) if isinstance(value, int | str) else id(value)


def _has_static_float(treedef: PyTreeDef) -> bool:
    node_type, static_values = treedef.node_data() or (tuple, None)
    leaves = [] if is_built_in(node_type) else jax.tree.leaves(static_values)
    has_float = any(isinstance(leaf, float) for leaf in leaves)
    return has_float or any(map(_has_static_float, treedef.children()))
