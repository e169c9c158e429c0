"""The points that a sweep runs: a Cartesian grid of settings, or a list of configurations."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fhjax.records import check_name
from fhjax.sweeps.labels import CONFIG, Label, Labels, format_label, unwrap_scalar

type GridLike = Mapping[str, Any] | Iterable[Mapping[str, Any]]


class Grid:
    """The settings of each point, as the trial function takes them.

    Args:
        grid: Each setting's values, as a list or as a dict from labels to values. Or a list of
            dicts, each with one point's settings.
        trial_fn: The function whose arguments the settings are.

    Attributes:
        labels: The points' labels in the result.
        size: The number of points.

    Raises:
        ValueError: If a setting is invalid, or the names do not match the arguments of `trial_fn`.
    """

    def __init__(self, grid: GridLike, trial_fn: Callable[..., object]) -> None:
        if not callable(trial_fn) or not np.iterable(grid):
            raise ValueError(_USAGE)
        signature = inspect.signature(trial_fn)
        self._configs: list[dict[str, Any]] | None = None
        if isinstance(grid, Mapping):
            axes = {name: _create_axis(name, items) for name, items in grid.items()}
            self._values = {name: values for name, (values, _) in axes.items()}
            self.labels = Labels({name: labels for name, (_, labels) in axes.items()})
            _check_arguments(signature, grid, "the grid's names")
        else:
            self._configs = list(map(_convert_config, grid))
            self.labels = Labels.from_configs(_label_configs(self._configs))
            for index, config in enumerate(self._configs):
                _check_arguments(signature, config, f"the keys of configuration {index}")
        self.size = self.labels.size

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (
            Labels(self._values).iterate_points() if self._configs is None else iter(self._configs)
        )

    def describe_point(self, point_index: int) -> str:
        """Return a suffix for an error message, such as " (at horizon=4)"."""
        return self.labels.format_suffix(point_index)


_USAGE = (
    "sweep takes a function that returns a Trial, then a dict of settings, each with a list of "
    "values, or a list of dicts, each with one configuration"
)


def _check_arguments(signature: inspect.Signature, settings: Mapping[str, Any], what: str) -> None:
    try:
        signature.bind_partial(**settings)  # first, so that a misspelt name is what is reported
        signature.bind(**settings)
    except TypeError as error:
        raise ValueError(
            f"{what} must be the trial function's arguments {signature}: {error}"
        ) from None


def _create_axis(name: str, items: Iterable[object]) -> tuple[list[Any], list[Any]]:
    """Return an axis's values and labels. NetCDF requires all numbers or all strings as labels."""
    check_name("a setting", name)
    if isinstance(items, str) or not np.iterable(items):
        raise ValueError(f"grid[{name!r}] must be a list of values: write [{items!r}]")
    labels = list(map(unwrap_scalar, items))
    values = list(map(unwrap_scalar, items.values())) if isinstance(items, Mapping) else labels
    if not values:
        raise ValueError(f"grid[{name!r}] is empty: give it at least one value")
    if not all(isinstance(label, int | float) for label in labels):
        fix = "pass the axis as a dict from labels to values"
        labels = [_require_label(f"grid[{name!r}]", label, fix) for label in labels]
    if len(set(labels)) < len(labels):
        raise ValueError(f"grid[{name!r}] repeats a value, in {labels}: list each one once")
    return values, labels


def _convert_config(config: object) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise ValueError(_USAGE)
    for name in config:
        check_name("a setting", name)
    if CONFIG in config:
        raise ValueError(f"{CONFIG!r} is the dimension of a list of configurations: rename the key")
    return {name: unwrap_scalar(value) for name, value in config.items()}


def _label_configs(configs: list[dict[str, Any]]) -> list[dict[str, Label]]:
    if not configs:
        raise ValueError("the list of configurations is empty: give it at least one dict")
    fix = "pass a string, and choose the value by it in the trial function"
    named_values: dict[tuple[str, str], object] = {}

    def create_label(name: str, value: Any) -> Label:
        if value is None or isinstance(value, int | float):
            return value
        label = _require_label(f"the setting {name!r}", value, fix)
        if callable(value) and named_values.setdefault((name, label), value) != value:
            raise ValueError(f"the setting {name!r} has two functions called {label}: {fix}")
        return label

    return [{name: create_label(name, x) for name, x in config.items()} for config in configs]


def _require_label(description: str, value: object, fix: str) -> str:
    if (label := format_label(value)) is None:
        raise ValueError(
            f"{description} contains a {type(value).__name__}, which has no name: {fix}"
        )
    return label
