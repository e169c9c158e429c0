"""The settings of a result: the axes of a grid, or the coordinates of a list of configurations."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from fhjax._core.validation import check_type
from fhjax.sweeps.labels import get_settings, select_labels

ALGORITHM_SETTINGS = ("algorithm", "learner")


def get_setting_dims(results: xr.Dataset) -> list[str]:
    """Return the names of the grid's axes, or ["config"] for a list of configurations."""
    return [str(dim) for dim in results["diverged"].dims if dim != "seed"]


def get_config_keys(results: xr.Dataset | xr.DataArray) -> list[str]:
    """Return the settings of a list of configurations, or [] for a grid."""
    coords = results.coords.items()
    return [str(name) for name, x in coords if x.dims == ("config",) and "type" in x.attrs]


def get_setting_names(results: xr.Dataset) -> list[str]:
    """Return the names of all settings."""
    return get_setting_dims(results) + get_config_keys(results)


def check_setting(results: xr.Dataset, name: str) -> None:
    """Raise ValueError unless `name` is a setting."""
    if name not in (names := get_setting_names(results)):
        kind = "a setting" if get_config_keys(results) else "an axis"
        raise ValueError(f"{name!r} is not {kind} of the result, which has {names}")


def find_algorithm_setting(results: xr.Dataset) -> str | None:
    """Return the setting `algorithm` or `learner`, or else the only one with text, or None."""
    names = get_setting_names(results)
    if matches := [name for name in ALGORITHM_SETTINGS if name in names]:
        return matches[0]
    matches = [name for name in names if results[name].dtype.kind in "UOT"]
    return matches[0] if len(matches) == 1 else None


def tabulate_configurations(results: xr.Dataset) -> pd.DataFrame:
    """Return a row per configuration and a column per key. A key that is absent is NA."""
    labels = results[["config"]]
    rows = [get_settings(labels.isel(config=index)) for index in range(results.sizes["config"])]
    table = pd.DataFrame(rows, results["config"].to_index(), get_config_keys(results), dtype=object)
    return restore_dtypes(table)


def tabulate_settings(results: xr.Dataset) -> pd.DataFrame:
    """Return a row per point, in row-major order, and a column per setting."""
    dims = get_setting_dims(results)
    if not dims:
        return pd.DataFrame(index=pd.RangeIndex(1))
    table = pd.MultiIndex.from_product([results[dim].values for dim in dims], names=dims)
    table = table.to_frame(index=False)
    if get_config_keys(results):
        return table.join(tabulate_configurations(results), on="config")
    return table


def restore_dtypes(table: pd.DataFrame) -> pd.DataFrame:
    """Infer the dtypes of object columns. Integers remain integers where some are missing."""
    is_integer = {name: pd.api.types.infer_dtype(table[name]) == "integer" for name in table}
    nullable = {name: "Int64" for name in table if is_integer[name] and table[name].hasnans}
    return table.astype(nullable).infer_objects()


def select_pair(
    results: xr.Dataset, first: Mapping[str, object], second: Mapping[str, object]
) -> tuple[xr.Dataset, xr.Dataset]:
    """Select two settings' runs, aligned along the settings that neither names."""
    for where in (first, second):
        check_type("a setting", where, Mapping, 'a dict, such as {"horizon": 8}')
        for name in where:
            check_setting(results, name)
    left, right = (select_labels(results, where) for where in (first, second))
    if get_config_keys(left) and get_config_keys(right):
        right = _match_configurations(left, right, {*first, *second})
    for dim in first.keys() & second.keys() & {*left.dims} & {*right.dims}:
        if {*left[dim].values} != {*right[dim].values}:
            raise ValueError(
                f"first and second list different values of {dim!r}, which do not pair up: "
                "name one value in each"
            )
    return left, right


def _match_configurations(left: xr.Dataset, right: xr.Dataset, named: set[str]) -> xr.Dataset:
    """Order and label `right` like `left`, by equality of the settings outside `named`."""
    keys = [key for key in get_config_keys(left) if key not in named]
    left_rows, right_rows = (
        list(zip(*(runs[key].values.astype(str) for key in keys), strict=True))
        for runs in (left, right)
    )
    if sorted(left_rows) != sorted(right_rows) or len(set(left_rows)) < left.sizes["config"]:
        raise ValueError(
            f"the two settings match {left.sizes['config']} and {right.sizes['config']} "
            'configurations, which do not pair up: name one each, as in {"config": 0}, or pass '
            "the result of held_out_best(results, by=...)"
        )
    matched = right.isel(config=np.array([right_rows.index(row) for row in left_rows]))
    return matched.assign_coords(config=left["config"].values)
