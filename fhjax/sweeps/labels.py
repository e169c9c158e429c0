"""The labels of a sweep's points, and how a result's coordinates and attributes hold them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np

if TYPE_CHECKING:
    import xarray as xr

CONFIG = "config"  # the dimension of a list of configurations

type Label = bool | int | float | str | None

_NUMBER_TYPES = {"bool": bool, "int": int, "float": float}  # each holds those before it


class Labels(NamedTuple):
    """The labels of every point. Points are indexed in row-major order.

    Attributes:
        axes: The labels along each dimension of the result.
        configs: Each point's settings, if the points are a list along the one axis `config`.
    """

    axes: dict[str, list[Any]]
    configs: list[dict[str, Label]] | None = None

    @classmethod
    def from_configs(cls, configs: list[dict[str, Label]]) -> Self:
        return cls({CONFIG: list(range(len(configs)))}, configs)

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`. Other keys of `settings` are ignored."""
        if "configs" in settings:
            return cls.from_configs(settings["configs"])
        return cls({k.removeprefix("grid."): v for k, v in settings.items() if k[:5] == "grid."})

    def to_json(self) -> dict[str, Any]:
        """Return the entries that describe the points in a result's attribute `settings`."""
        if self.configs is not None:
            return {"configs": self.configs}
        return {f"grid.{name}": labels for name, labels in self.axes.items()}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def iterate_points(self) -> Iterator[dict[str, Label]]:
        """Yield the labels of each point, by setting."""
        if self.configs is not None:
            return iter(self.configs)
        return (
            dict(zip(self.axes, x, strict=True)) for x in itertools.product(*self.axes.values())
        )

    def describe_point(self, point_index: int) -> str:
        """Return a point's settings as text, such as "horizon=4, n=2"."""
        point = next(itertools.islice(self.iterate_points(), int(point_index), None))
        return ", ".join(f"{name}={label}" for name, label in point.items())

    def format_suffix(self, point_index: int) -> str:
        """Return a suffix for an error message, such as " (at horizon=4)"."""
        return f" (at {settings})" if (settings := self.describe_point(point_index)) else ""

    def build_coords(self) -> dict[str, tuple[str, np.ndarray, dict[str, str]]]:
        """Return the dimension, the values and the attributes of each coordinate."""
        coords = {
            name: (name, np.array(labels), dict[str, str]()) for name, labels in self.axes.items()
        }
        for name in dict.fromkeys(name for config in self.configs or () for name in config):
            coords[name] = CONFIG, *_build_column(name, self.configs or [])
        return coords


def _build_column(name: str, configs: list[dict[str, Label]]) -> tuple[np.ndarray, dict[str, str]]:
    """Return one setting's coordinate, and the attributes from which `get_settings` restores it."""
    given = [config[name] for config in configs if name in config]
    numbers = [x for x in given if isinstance(x, float) or _is_small_integer(x)]
    nan_is_none = len(given) == len(configs) and None in given
    if not numbers or len(numbers) + nan_is_none * given.count(None) < len(given):
        texts = [str(config.get(name, "")) for config in configs]
        return np.array(texts), {"type": "str"} | ({"none": "None"} if None in given else {})
    type_name = next(
        (n for n in ("bool", "int") if all(isinstance(x, _NUMBER_TYPES[n]) for x in numbers)),
        "float",
    )
    values = [np.nan if (label := config.get(name)) is None else label for config in configs]
    return np.array(values), {"type": type_name} | ({"none": "nan"} if nan_is_none else {})


def _is_small_integer(label: Label) -> bool:
    """Whether it is an integer that a float64 column holds exactly."""
    return isinstance(label, int) and abs(label) <= 2**53


def get_settings(point: "xr.Dataset | xr.DataArray") -> dict[str, Label]:
    """Return the settings of one configuration, such as `results.isel(config=3)`, as given."""
    settings: dict[str, Label] = {}
    for name, coordinate in point.coords.items():
        if (type_name := coordinate.attrs.get("type")) is None:
            continue
        if str(label := coordinate.item()) == coordinate.attrs.get("none"):
            settings[str(name)] = None
        elif type_name == "str":
            settings |= {str(name): label} if label else {}
        elif not math.isnan(label):
            settings[str(name)] = _NUMBER_TYPES[type_name](label)
    return settings


def unwrap_scalar(value: Any) -> object:
    """Convert a NumPy or JAX scalar to Python's, and return anything else unchanged."""
    is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
    return value.item() if is_scalar else value


def format_label(value: Any) -> str | None:
    """Return the text that labels `value`, or None if it has no name."""
    if value is None or isinstance(value, str | Real | tuple):
        return str(value)
    return value.__name__ if getattr(value, "__name__", "").isidentifier() else None


def select_labels(results: "xr.Dataset", where: Mapping[str, object]) -> "xr.Dataset":
    """Return `results.sel(where)`, or raise a ValueError that lists the valid axes or labels.

    A setting along `config` keeps the configurations that have it. If one remains, so does no axis.
    """
    settings = [name for name, x in results.coords.items() if "type" in x.attrs and x.ndim]
    for name, label in sorted(where.items(), key=lambda item: item[0] not in settings):
        if name not in (*results.dims, *settings):
            axes = [*map(str, (*results["diverged"].dims, *settings))]
            raise ValueError(f"{name!r} is not an axis of the result, which has {axes}")
        try:
            is_setting = name in settings
            results = (
                _filter_configs(results, name, label) if is_setting else results.sel({name: label})
            )
        except KeyError:
            values = np.array(list(dict.fromkeys(results[name].values.tolist())))
            labels = np.array2string(values, separator=", ", threshold=20)
            raise ValueError(f"the result has no {name} {label!r}, only {labels}") from None
    is_one_config = results.sizes.get(CONFIG) == 1 and not where.keys().isdisjoint(settings)
    return results.squeeze(CONFIG) if is_one_config else results


def _filter_configs(results: "xr.Dataset", name: str, label: object) -> "xr.Dataset":
    values, labels = results[name].values, label if isinstance(label, list) else [label]
    if results[name].attrs["type"] == "str":
        is_selected = np.isin(values, [str(format_label(x)) for x in labels])
    else:
        numbers = [x for x in map(unwrap_scalar, labels) if isinstance(x, Real)]
        is_selected = np.isin(values, np.array(numbers)) | (np.isnan(values) & (None in labels))
    if not is_selected.any():
        raise KeyError(label)
    return results.isel({CONFIG: is_selected})
