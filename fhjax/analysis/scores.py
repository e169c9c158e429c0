"""Validate a result, and reduce its records to a curve or a score for each run."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import xarray as xr

from fhjax._core.formatting import describe_value
from fhjax._core.validation import check_type
from fhjax.analysis import episodes
from fhjax.analysis.settings import get_setting_names

type Score = Literal["mean", "final"] | float

_DEFAULT_METRICS = ("value_error", "episode_return", "episode_length", "eval_return")
# `eval_predicted_value` and `eval_horizon_return` have no direction: both scale with the horizon
# and the discount, so maximising them would select those and not the best policy.
IS_MAXIMIZED = {
    "value_error": False,
    "episode_length": False,
    "eval_length": False,
    "episode_return": True,
    "episodes": True,
    "eval_return": True,
}


def get_time_dim(results: xr.Dataset) -> str:
    """Return the dimension along which the runs were recorded: "episode" or "step"."""
    return "episode" if "episode" in results.dims else "step"


def check_runs(results: xr.Dataset) -> None:
    """Raise ValueError unless `results` is a sweep's result, or a selection that keeps `seed`."""
    check_type("results", results, xr.Dataset, "the Dataset that sweep or load returns")
    if "diverged" not in results:
        raise ValueError("results must keep `diverged`: pass the whole Dataset, and set metric=")
    if not results.sizes.get("seed"):
        raise ValueError(
            "results must have runs along `seed`: pass a sweep's result before any mean, and "
            "select with a list, as in sel(seed=[0])"
        )
    if results["diverged"].dtype != bool:
        raise ValueError(
            "`diverged` must be boolean, and `where` converts it to floats: select runs "
            'with sel or isel, as in results.isel(config=results["step_size"] < 0.1)'
        )


def resolve_metric(results: xr.Dataset, metric: str | None, *, allow_vector: bool = False) -> str:
    """Validate `results` and `metric`, and return `metric` or the default one."""
    names = _list_records(results)
    metric = metric or _select_default_metric(results)
    check_type("metric", metric, str, "the name of one record")
    if metric in get_setting_names(results):
        raise ValueError(f"{metric!r} is a setting and not a metric: pass it as over= or x=")
    if metric not in names:
        raise ValueError(f"cannot show {metric!r}: the records are {', '.join(names)}")
    if not allow_vector and (dims := get_component_dims(results, metric)):
        example = ", ".join(f"{dim}=0" for dim in dims)
        raise ValueError(f"{metric!r} is not a scalar: select a component, as in isel({example})")
    return metric


def resolve_metrics(results: xr.Dataset, metrics: str | Sequence[str] | None) -> list[str]:
    """Return the records that `metrics` names. A dict recorder's name gives all of its entries."""
    names, resolved = _list_records(results), []
    requested: Sequence[Any] = metrics if isinstance(metrics, list | tuple) else [metrics]
    for metric in requested or [None]:
        entries = [name for name in names if name.startswith(f"{metric}_")]
        is_dict = entries and metric not in results.variables
        resolved += entries if is_dict else [resolve_metric(results, metric, allow_vector=True)]
    return resolved


def resolve_direction(metric: str, maximize: bool | None) -> bool:
    """Return whether a higher `metric` is better."""
    if (maximize := IS_MAXIMIZED.get(metric) if maximize is None else maximize) is None:
        raise ValueError(f"set maximize= to say whether a higher {metric} is better")
    return maximize


def get_component_dims(results: xr.Dataset, metric: str) -> list[str]:
    """Return the dimensions that a vector record has and a scalar one lacks."""
    scalar_dims = {*results["diverged"].dims, get_time_dim(results)}
    return [str(dim) for dim in results[metric].dims if dim not in scalar_dims]


def _list_records(results: xr.Dataset) -> list[str]:
    """Validate `results`, and return the variables that have a value per run and record time."""
    check_runs(results)
    if not results.sizes.get(time_dim := get_time_dim(results)):
        raise ValueError(
            "results must have records along `episode` or `step`: select a span within the run, "
            "or with a list, as in isel(episode=[-1])"
        )
    dims = {*results["diverged"].dims, time_dim}
    return [str(name) for name in results if set(results[name].dims) >= dims]


def _select_default_metric(results: xr.Dataset) -> str:
    """Select the first of `_DEFAULT_METRICS` among those that the most runs have."""
    names = [name for name in _DEFAULT_METRICS if name in results]
    if "episode_return" in results and results["episode_return"].equals(-results["episode_length"]):
        names.remove("episode_return")
    if not names:
        raise ValueError(f"the result has none of {_DEFAULT_METRICS}: set metric=")
    has_value = results[names].notnull().any(get_time_dim(results)) | results["diverged"]
    return max(names, key=lambda name: int(has_value[name].sum()))


def _has_unfinished_episodes(results: xr.Dataset, metric: str) -> bool:
    return metric in episodes.EPISODE_METRICS and get_time_dim(results) == "step"


def is_partial(results: xr.Dataset) -> bool:
    """Return whether `results` has the flags of `load(partial=True)`. A record is never boolean."""
    return "completed" in results.data_vars and results["completed"].dtype == bool


def _get_completed(results: xr.Dataset) -> xr.DataArray | bool:
    return results["completed"] if is_partial(results) else True


def find_censored_runs(
    results: xr.Dataset, metric: str, score: Score = "mean"
) -> xr.DataArray | None:
    """Return whether each run ended no episode, or None if `metric` does not depend on that."""
    if not _has_unfinished_episodes(results, metric):
        return None
    records = results[metric].isel(step=_find_scored_records(results, score))
    return records.isnull().all("step") & _get_completed(results)


def compute_curves(results: xr.Dataset, metric: str) -> xr.DataArray:
    """Return the value of `metric` for each run and record time."""
    if _has_unfinished_episodes(results, metric):
        return episodes.estimate_curves(results, metric).where(_get_completed(results))
    return results[metric]


def compute_scores(results: xr.Dataset, metric: str, score: Score = "mean") -> xr.DataArray:
    """Reduce each run's records to one number, which is NaN if it diverged or is unfinished.

    A mean is over episodes for a length or a return, and otherwise over time.
    """
    time = get_time_dim(results)
    window = {time: _find_scored_records(results, score)}
    if score == "final":
        values = compute_curves(results, metric).isel({time: -1}, drop=True)
    elif _has_unfinished_episodes(results, metric):
        values = episodes.estimate_scores(results.isel(window), metric)
    else:
        spans = _compute_spans(results).isel(window)
        values = (results[metric].isel(window) * spans).sum(time, skipna=False) / spans.sum()
    return values.where(~results["diverged"] & _get_completed(results))


def describe_score(score: Score) -> str:
    """Return the prefix of an axis label, such as "final"."""
    return score if isinstance(score, str) else f"last {100 * score:g}% of"


def _find_scored_records(results: xr.Dataset, score: Score) -> slice:
    """Validate `score`, and return the records that overlap the part of the run that it covers."""
    if isinstance(score, str) and score in ("mean", "final"):
        return slice(None)
    if isinstance(score, bool) or not isinstance(score, Real) or not 0 < float(score) <= 1:
        raise ValueError(
            'score must be "mean", "final", or the last fraction of the run to average, above 0 '
            f"and at most 1, not {describe_value(score)}"
        )
    elapsed = _compute_spans(results).values.cumsum()
    start_time = np.round((1 - float(score)) * elapsed[-1], 6)
    return slice(np.searchsorted(elapsed[:-1], start_time, side="right"), None)


def _compute_spans(results: xr.Dataset) -> xr.DataArray:
    """Return the time that each record covers."""
    time = get_time_dim(results)
    # A record covers the time since the previous one, which a selection may have omitted.
    spans = results[time] - results[time].shift({time: 1}, fill_value=0)
    if len(times := results[time].values) > 1 and times[0] > times[1] - times[0]:
        spans = spans.where(results[time] > times[0], spans.isel({time: 1}, drop=True))
    return spans
