"""Treat a log's truncations as right censoring.

The age of a step is its index within its episode. One Kaplan-Meier estimate of the truncation
hazard by age serves two purposes: it reweights the sums in `logs.fit` and `logs.scorer`, and it
imputes `Transition.remaining_steps` for n-step learners.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from fhjax._core.validation import MAX_COUNT
from fhjax.datasets.log import Log, RequiredColumns
from fhjax.types import Transition

# The first and last age of spans of nonterminal steps, and whether each span ends in a truncation.
type _Spans = tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"], Bool[np.ndarray, " N"]]


class Censoring(NamedTuple):
    """The truncation hazard by age. A time limit of L steps is a hazard of 1 at age L - 1.

    Attributes:
        ages: The ages at which a truncation was observed, ascending, and then a sentinel above
            every real age.
        hazards: The hazard at each of `ages`. It is 0 at every other age.
    """

    ages: Int[np.ndarray, " N"]
    hazards: Float[np.ndarray, " N"]

    def get_hazard(self, ages: Int[np.ndarray, " T"]) -> Float[np.ndarray, " T"]:
        """Return the probability that a nonterminal step at each of `ages` is truncated."""
        indices = np.searchsorted(self.ages, ages)
        return np.where(self.ages[indices] == ages, self.hazards[indices], 0)


def estimate_censoring(log: Log, required_columns: RequiredColumns) -> Censoring:
    """Estimate the truncation hazard of a log, reading one chunk at a time.

    Args:
        log: The recorded rows.
        required_columns: The optional columns in which a missing value is a gap.

    Returns:
        The hazard at each age. An age that only one step reaches has hazard 0, or a gap in the
        longest episode would be mistaken for a time limit.
    """

    def read_spans() -> Iterator[_Spans]:
        for start, ages in log.compute_ages(log.chunk_size):
            steps, rows = log.transitions(required_columns, start, start + log.chunk_size)
            is_nonterminal = ~np.asarray(steps.terminated)
            ages = ages[rows - start][is_nonterminal]
            yield ages, ages, np.asarray(steps.truncated)[is_nonterminal]

    return _estimate_kaplan_meier(read_spans, min_at_risk=2)


class Segments:
    """The time limit of each segment of a log. A segment is a run of consecutive transitions.

    A truncated segment's limit is its length. A terminated segment's limit is unobserved, so it is
    sampled from the Kaplan-Meier distribution, conditional on being at least the segment's length.
    If every truncation is at one length, that length is every segment's limit.

    Args:
        chunks: All of the log's transitions, in order.
        n: The number of rewards that the learner sums in one update.

    Raises:
        ValueError: If every segment's limit is less than `n`.
    """

    def __init__(self, chunks: Iterable[Transition], n: int) -> None:
        stops, flags, offset = [np.zeros(0, int)], [np.zeros(0, bool)], 0
        for chunk in chunks:
            terminated = np.asarray(chunk.terminated)
            last_rows = np.flatnonzero(terminated | chunk.truncated)
            stops.append(offset + last_rows + 1)
            flags.append(terminated[last_rows])
            offset += len(terminated)
        self._stops = np.concatenate(stops)
        lengths = np.diff(self._stops, prepend=0)
        limits = _impute_limits(lengths, np.concatenate(flags))
        if len(limits) and limits.max() < n:
            raise ValueError(
                f"the log is truncated after at most {limits.max()} consecutive steps, fewer than "
                f"the n={n} rewards that an update sums: use a smaller n (fhmc has n=horizon)"
            )
        self._deadlines = self._stops - lengths + limits

    def annotate(self, steps: Transition, offset: int = 0) -> Transition:
        """Return `steps`, which start at transition index `offset`, with `remaining_steps` set."""
        indices = offset + np.arange(np.size(steps.terminated))
        remaining = self._deadlines[np.searchsorted(self._stops, indices, "right")] - indices - 1
        return steps._replace(remaining_steps=remaining.clip(0, MAX_COUNT).astype(np.int32))


def _estimate_kaplan_meier(
    read_spans: Callable[[], Iterable[_Spans]], min_at_risk: int
) -> Censoring:
    """Estimate hazard(age) = spans truncated at that age / spans that include it, in two passes."""
    truncation_counts: Counter[int] = Counter()
    for _, last_ages, is_truncated in read_spans():
        truncation_counts.update(last_ages[is_truncated].tolist())
    ages = np.array([*sorted(truncation_counts), 2**62])
    at_risk_changes = np.zeros(len(ages), int)
    for first_ages, last_ages, _ in read_spans():
        np.add.at(at_risk_changes, np.searchsorted(ages, first_ages), 1)
        np.add.at(at_risk_changes, np.searchsorted(ages, last_ages, "right"), -1)
    at_risk, counts = at_risk_changes.cumsum(), [truncation_counts[age] for age in ages.tolist()]
    return Censoring(ages, np.where(at_risk >= min_at_risk, counts / at_risk.clip(1), 0))


def _impute_limits(
    lengths: Int[np.ndarray, " N"], terminated: Bool[np.ndarray, " N"]
) -> Int[np.ndarray, " N"]:
    """Return each segment's time limit. A truncation by the end of the log is not evidence."""
    count = len(lengths) - np.count_nonzero(~terminated[-1:])
    last_ages = (lengths - 1 - terminated)[:count]
    spans = np.zeros_like(last_ages), last_ages, ~terminated[:count]
    ages, hazards = _estimate_kaplan_meier(lambda: [spans], min_at_risk=1)
    limits, survival = ages + 1, np.cumprod(np.append(1, 1 - hazards[:-1]))
    uniform = 1 - np.random.default_rng(0).random(len(lengths))
    levels = uniform * survival[np.searchsorted(limits, lengths)]
    return np.where(terminated, limits[np.searchsorted(-survival[1:], -levels, "right")], lengths)
