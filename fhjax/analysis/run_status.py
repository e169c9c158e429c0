"""Find the runs that a table or a figure must point out: exploded and unfinished ones."""

import numpy as np
import xarray as xr

from fhjax.analysis.estimators import Columns
from fhjax.analysis.scores import get_time_dim, is_partial

# On held-out runs: the progress of the unfinished sweep from which their settings were selected.
PROVISIONAL_ATTRIBUTE = "selected_from"
_MAX_MAGNITUDE = 1e15  # at about 1e16, adding a reward of 1 no longer changes a float64
_MAX_GROWTH = 1e3
# For each record of values, the records of returns that also show their true scale.
_VALUE_RECORDS = {"value_error": (), "eval_predicted_value": ("eval_horizon_return",)}


def find_exploded_runs(results: xr.Dataset) -> xr.DataArray:
    """Return whether each run has finite weights but ends with values far out of scale.

    Only the last record counts, as a run that converges can pass through huge values.
    """
    diverged, time = results["diverged"], get_time_dim(results)
    exploded = xr.zeros_like(diverged)
    for name, values in results.data_vars.items():
        if values.dtype.kind != "f" or not values.size or not {*diverged.dims} <= {*values.dims}:
            continue
        first, last = (values.isel({time: i}, True, "ignore") for i in (0, -1))
        if name in _VALUE_RECORDS:
            scale = np.fmax(abs(first), 1)
            for returns in (results[key] for key in _VALUE_RECORDS[name] if key in results):
                scale = np.fmax(scale, abs(returns).max({time} & {*returns.dims}))
            is_huge = (abs(last) / _MAX_GROWTH > scale) | (abs(last) > _MAX_MAGNITUDE)
        else:  # an infinite value of a user's record need not be a fault
            is_huge = ((last > _MAX_MAGNITUDE) | (last < -_MAX_MAGNITUDE)) & np.isfinite(last)
        exploded = exploded | is_huge.any([dim for dim in is_huge.dims if dim not in diverged.dims])
    return exploded & ~diverged


def get_flags(results: xr.Dataset) -> Columns:
    """Return each run's `diverged` and `exploded`, and in a partial result `completed`."""
    flags = {"diverged": results["diverged"], "exploded": find_exploded_runs(results)}
    return flags | ({"completed": results["completed"]} if is_partial(results) else {})


def compute_partial_mean(values: xr.DataArray, flags: Columns) -> xr.DataArray:
    """Return the mean over the finished runs, which is biased unless all runs have finished."""
    completed = flags.get("completed", xr.ones_like(flags["diverged"]))
    total = values.where(~flags["diverged"]).where(completed, 0).sum("seed", skipna=False)
    return total / completed.sum("seed")


def describe_progress(results: xr.Dataset) -> str:
    """Return the count of finished runs, or "" if all have finished."""
    if PROVISIONAL_ATTRIBUTE in results.attrs:
        return f"{results.attrs[PROVISIONAL_ATTRIBUTE]}, so the selected settings are provisional"
    if not is_partial(results) or (completed := results["completed"].values).all():
        return ""
    return f"Partial result: {completed.sum():,} of {completed.size:,} runs finished"
