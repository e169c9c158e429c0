"""Choose the grid points that share a branch although their horizons differ.

A family is the jobs that differ only in their horizon, their recorders and their data, and have
the same compiler options. Each family is divided into buckets, and a bucket's jobs are padded to
its longest horizon.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from fhjax._core.barriers import KEEPS_CPU_BARRIERS
from fhjax._core.pytree import StaticCallable, Structure, split_tree
from fhjax.execution.compiler_options import get_compiler_options
from fhjax.learners.base import Learner
from fhjax.learners.fhq import FHQ
from fhjax.learners.fhtd import FHTD
from fhjax.learners.heads import FixedHorizon
from fhjax.learners.horizon_traces import HorizonTrace
from fhjax.learners.n_step import NStep
from fhjax.learners.targets import Expected, Greedy, NextAction, StateValue
from fhjax.loop.budget import Budget
from fhjax.optimizers.sgd import SGD
from fhjax.policies import EpsilonGreedy, TablePolicy, Uniform
from fhjax.resolved_trial import ResolvedTrial
from fhjax.sweeps.jobs import Job, Trace
from fhjax.sweeps.padded_job import Member, PaddedJob, resize_trial
from fhjax.sweeps.part_names import describe_structure
from fhjax.sweeps.signatures import Signature, SignatureStore
from fhjax.types import Key
from fhjax.values.feature_vectors import Sparse
from fhjax.values.linear import Linear
from fhjax.values.tabular import Table

# A horizon is padded if that adds at most so many accesses to a weight, over all of its runs. They
# take a CPU core about a quarter of the time in which a branch compiles.
_MAX_ADDED_WORK = 10**9
_ASSUMED_EPISODE_LENGTH = 1000  # with no shorter time limit
_MAX_HORIZON = 2**16  # it is passed as a float, which may be float32
_PROBE_HORIZON = 3  # at which jobs are compared


class _Candidate(NamedTuple):
    """The points of one structure, with the job and the trial of the first."""

    points: list[int]
    job: Job
    trial: ResolvedTrial
    is_discounted: bool  # at any point

    @property
    def horizon(self) -> int:
        return len(self.trial.learner.spec.horizons)


class HorizonPadder:
    """Pads the jobs of one sweep.

    Args:
        store: Holds the signatures' arrays.
        trace: Hashes the run of a structure.
        budget: The length of each run.
        seed_count: The number of runs at each point.
        has_fixed_sum_order: Whether padding leaves the order of a head's sums as it is. It does in
            XLA's CPU code, and not where a sum is divided among threads.
    """

    def __init__(
        self,
        store: SignatureStore,
        trace: Trace,
        budget: Budget,
        seed_count: int,
        has_fixed_sum_order: bool,
    ) -> None:
        self._store, self._trace, self._budget = store, trace, budget
        self._seed_count, self._has_fixed_sum_order = seed_count, has_fixed_sum_order

    def pad_jobs(
        self, signatures: list[Signature], built: list[Signature]
    ) -> Iterator[tuple[int, Signature, int]]:
        """Yield the index of each point to pad, its new signature and its padded horizon.

        Args:
            signatures: Each point's job.
            built: Each point's job before any deferral, which holds its trial.
        """
        by_structure = _group_by((s.structure, point) for point, s in enumerate(signatures))
        if len(by_structure) == 1 or not KEEPS_CPU_BARRIERS:  # without them last bits depend on H
            return
        candidates = []
        for points in by_structure:
            trial = self._store.get_tree(built[points[0]]).trial
            if trial.start is None and _has_nested_heads(trial.learner):
                learners = (self._store.get_tree(built[point]).trial.learner for point in points)
                is_discounted = any(learner.discount != 1 for learner in learners)
                job = self._store.get_tree(signatures[points[0]])
                candidates.append(_Candidate(points, job, trial, is_discounted))
        for family in self._find_families(filter(self._can_pad, candidates)):
            for bucket in self._divide_family(family):
                if bucket[0].horizon > bucket[-1].horizon:
                    yield from self._pad_bucket(bucket, signatures)

    def _can_pad(self, candidate: _Candidate) -> bool:
        """Whether padded runs are bit-identical, although XLA may fuse a multiply and an add."""
        trial, learner = candidate.trial, cast(Learner, candidate.trial.learner)
        has_traces, is_expected = type(learner) is HorizonTrace, type(learner.target) is Expected
        if has_traces and trial.record:  # a recorder may read the traces, whose layout differs
            return False
        has_errors, is_table = candidate.job.exact is not None, type(learner.values) is Table
        has_sums = has_traces or is_expected or has_errors or trial.record or not is_table
        if has_sums and not self._has_fixed_sum_order:
            return False
        if not _count_binary_features(trial):  # in a dot, which product is fused depends on H
            return False
        # The target's products are fused only within a loop over the heads above the first.
        has_loop = candidate.horizon > 2 and learner.heads.get_base() is None
        return has_loop or not (candidate.is_discounted or is_expected)

    def _find_families(self, candidates: Iterable[_Candidate]) -> Iterator[list[_Candidate]]:
        """User code is compared by its trace, unless the objects are the same."""

        def describe_candidate(candidate: _Candidate) -> Hashable:
            job, trial = candidate.job, candidate.trial
            options = frozenset(get_compiler_options("cpu", [candidate.horizon]).items())
            return describe_family(trial), options, frozenset(job.floats), job.exact is None

        for similar in _group_by((describe_candidate(c), c) for c in candidates):
            probes = [_create_probe(candidate.job) for candidate in similar]
            if len(set(probes)) == 1:
                yield similar
            else:
                keys = (d.text if (d := self._trace(s)).is_complete else s for s in probes)
                yield from _group_by(zip(keys, similar, strict=True))

    def _divide_family(self, family: list[_Candidate]) -> Iterator[list[_Candidate]]:
        """Yield buckets, each in descending order of horizon."""
        point_counts: Counter[int] = Counter()
        for candidate in family:
            point_counts[candidate.horizon] += len(candidate.points)
        bucket, *others = ([c] for c in sorted(family, key=lambda c: -c.horizon))
        estimate_work = _create_work_estimate(family[0], self._budget)
        for (candidate,) in others:
            added_work = estimate_work(bucket[0].horizon) - estimate_work(candidate.horizon)
            if added_work * point_counts[candidate.horizon] * self._seed_count > _MAX_ADDED_WORK:
                yield bucket
                bucket = []
            bucket.append(candidate)
        yield bucket

    def _pad_bucket(
        self, bucket: list[_Candidate], signatures: list[Signature]
    ) -> Iterator[tuple[int, Signature, int]]:
        longest = bucket[0]
        members: tuple[Member, ...] = ()
        if longest.trial.record or longest.job.exact is not None:
            members = tuple(
                Member(c.horizon, c.job.trial if callable(c.job.trial) else c.trial.record)
                for c in bucket
            )
        structure = split_tree(PaddedJob(longest.job, 0.0, 0.0, members))[0]
        for index, candidate in enumerate(bucket):
            for point in candidate.points:
                _, digests, scalars = signatures[point]
                if longest.job.exact is not None:  # which is the last array
                    (exact,) = self._store.get_arrays(digests[-1:])
                    exact = np.resize(exact, longest.job.exact.shape)  # the added rows are unread
                    digests = digests[:-1] + self._store.compute_signature(exact).digests
                scalars += float(candidate.horizon), float(index)
                yield point, Signature(structure, digests, scalars), longest.horizon


def describe_family(trial: ResolvedTrial) -> Hashable:
    """Describe a trial's built-in parts and record names, less a horizon that could be padded."""
    resized = resize_trial(trial, _PROBE_HORIZON) if _has_nested_heads(trial.learner) else trial
    return describe_structure(split_tree(resized)[0]), frozenset(trial.record)


def _has_nested_heads(learner: Any) -> bool:
    """Whether it is a one-step or lambda learner that contains those of all shorter horizons."""
    if type(learner) not in (FHQ, FHTD, NStep, HorizonTrace):
        return False
    heads, policy = learner.heads, learner.target.get_policy()
    has_table_per_head = type(policy) is TablePolicy and policy.table.ndim > 2
    return (
        type(heads) is FixedHorizon
        and heads.horizon <= _MAX_HORIZON
        and (heads.n, heads.selected_horizons) == (1, None)
        and heads.head_weights is None
        and heads.growth is None
        and getattr(learner, "buffer", None) is None
        and type(learner.values) in (Table, Linear)
        and learner.num_signals is None
        and type(learner.optimizer) is SGD
        and not _is_step_size_per_head(learner.step_size)
        and type(learner.target) in (StateValue, NextAction, Greedy, Expected)
        and (policy is None or type(policy) in (EpsilonGreedy, Uniform, TablePolicy))
        and not has_table_per_head
    )


def _is_step_size_per_head(step_size: Any) -> bool:
    if callable(step_size):
        return bool(jax.eval_shape(lambda count: step_size(count), np.int32(0)).shape)
    return bool(np.ndim(step_size))


def _count_binary_features(trial: ResolvedTrial) -> int:
    """Return the number of an observation's active features if each is 1, and otherwise 0."""
    if type(values := cast(Learner, trial.learner).values) is Table:
        return 1

    def get_features(key: Key) -> Any:
        return values.get_features(trial.env.reset(key)[1], 0)

    features = jax.eval_shape(get_features, jax.eval_shape(jax.random.key, 0))
    return features.shape[-1] if type(features) is Sparse and features.entries is None else 0


def _create_probe(job: Job) -> Structure:
    """Return a structure whose trace is the same for all jobs of a family."""
    if not callable(build := job.trial):
        return split_tree(Job(resize_trial(build, _PROBE_HORIZON), {}, None))[0]
    resized = StaticCallable(lambda **floats: resize_trial(build(**floats), _PROBE_HORIZON))
    return split_tree(Job(resized, job.floats, None))[0]


def _create_work_estimate(candidate: _Candidate, budget: Budget) -> Callable[[int], int]:
    """Return a function from the horizon to the number of accesses to a weight in one run."""
    trial = candidate.trial
    values: Any = trial.learner.values  # type: ignore[union-attr]
    row_count = _count_binary_features(trial)
    action_count, step_count = values.num_actions or 1, budget.length
    if budget.unit == "episode":
        step_count *= min(trial.time_limit or _ASSUMED_EPISODE_LENGTH, _ASSUMED_EPISODE_LENGTH)
    is_copied = bool(trial.eval_episodes or trial.record or candidate.job.exact is not None)
    pass_count = 2 + is_copied * budget.num_records  # over all weights

    def estimate_work(horizon: int) -> int:
        write_count = horizon if type(trial.learner) is HorizonTrace else 1
        step_work = row_count * (action_count + write_count)
        return horizon * (step_count * step_work + pass_count * values.num_features * action_count)

    return estimate_work


def _group_by[T](pairs: Iterable[tuple[Hashable, T]]) -> list[list[T]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return list(groups.values())
