"""Which runs a sweep has, and which of them another sweep has too."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from fhjax.sweeps.labels import Label, Labels

ABSENT = -1


class Scope(NamedTuple):
    """Every point with every seed. A run's index is `point_index * len(seeds) + seed_index`.

    Attributes:
        labels: The points.
        seeds: The seeds, in the order of the result.
        digests: A hash of what each point computes. Empty for a file of fhjax 0.1.0.
    """

    labels: Labels
    seeds: Int[np.ndarray, " seeds"]
    digests: list[str]

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> Self:
        """Return the scope of the sweep that saved a file with the attributes `attrs`."""
        settings = json.loads(attrs["settings"])
        seeds = np.array(x) if isinstance(x := settings["seeds"], list) else np.arange(x)
        return cls(Labels.from_json(settings), seeds, attrs.get("point_digests", "").split())

    @property
    def dims(self) -> tuple[str, ...]:
        return *self.labels.axes, "seed"

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.labels.shape, len(self.seeds)

    @property
    def run_count(self) -> int:
        return self.labels.size * len(self.seeds)


class Overlap:
    """The runs that a `requested` scope shares with a `saved` one.

    Two points match if their digests are equal and the settings of one include the other's, so an
    axis of one value may be left out. Failing that, they match if their settings are equal.

    Attributes:
        unverified_points: The requested points that match by their settings alone.
        is_identity: Whether the scopes have the same labels, in the same order.
        is_subset: Whether every requested run is in the saved scope.
        is_superset: Whether every saved run is in the requested scope.
    """

    def __init__(self, requested: Scope, saved: Scope) -> None:
        self._requested, self._saved = requested, saved
        self._points, self.unverified_points = _match_points(requested, saved)
        self._omitted_points = np.flatnonzero(_match_points(saved, requested)[0] == ABSENT)
        indices = {seed: index for index, seed in enumerate(saved.seeds.tolist())}
        self._seeds = np.array([indices.get(seed, ABSENT) for seed in requested.seeds.tolist()])
        self._omitted_seeds = np.setdiff1d(saved.seeds, requested.seeds)
        self.is_identity = _list_labels(requested) == _list_labels(saved)
        self.is_subset = ABSENT not in self._points and ABSENT not in self._seeds
        self.is_superset = not (len(self._omitted_points) or len(self._omitted_seeds))

    def find_runs(
        self, saved_runs: Int[np.ndarray, " m"] | None
    ) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """Return the requested runs that are among `saved_runs`, and their indices in it.

        None stands for all saved runs, in order.
        """
        is_saved = (self._points != ABSENT)[:, None] & (self._seeds != ABSENT)
        sources = (self._points[:, None] * len(self._saved.seeds) + self._seeds)[is_saved]
        runs = np.flatnonzero(is_saved)
        if saved_runs is None:
            return runs, sources
        rows = np.full(self._saved.run_count, ABSENT)
        rows[saved_runs] = np.arange(len(saved_runs))
        is_found = rows[sources] != ABSENT
        return runs[is_found], rows[sources[is_found]]

    def describe_omission(self) -> str:
        """Name a saved run that is not requested, such as "seed 3" or "horizon=4"."""
        if len(self._omitted_points):
            return self._saved.labels.describe_point(self._omitted_points[0]) or "its only setting"
        return f"seed {self._omitted_seeds[0]}"


def _list_labels(scope: Scope) -> list[object]:
    return [*scope.labels.axes.items(), scope.labels.configs, scope.seeds.tolist()]


def _match_points(scope: Scope, other: Scope) -> tuple[Int[np.ndarray, " P"], list[int]]:
    """Return each point's index in `other` or `ABSENT`, and the points that no digest matched."""
    other_keys = list(map(_make_key, other.labels.iterate_points()))
    by_key = {key: index for index, key in enumerate(other_keys)}
    by_digest = defaultdict(list)
    for index, digest in enumerate(other.digests):
        by_digest[digest].append(index)
    indices, unverified_points = np.full(scope.labels.size, ABSENT), []
    for point, key in enumerate(map(_make_key, scope.labels.iterate_points())):
        candidates = by_digest[scope.digests[point]] if scope.digests else []
        nested = (i for i in candidates if key <= other_keys[i] or key >= other_keys[i])
        if (index := next(nested, ABSENT)) == ABSENT and key in by_key:
            index = by_key[key]
            unverified_points.append(point)
        indices[point] = index
    return indices, unverified_points


def _make_key(settings: dict[str, Label]) -> frozenset[tuple[str, str]]:
    """The other values of an axis decide whether a label is 4, 4.0 or "4", so those are equal."""
    return frozenset((name, str(label).removesuffix(".0")) for name, label in settings.items())
