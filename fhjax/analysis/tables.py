"""Build the columns of a table from the runs' scores, and the table from its columns."""

from typing import Literal

import pandas as pd
import xarray as xr

from fhjax.analysis import run_status, scores, settings
from fhjax.analysis.estimators import ESTIMATORS, Columns

type Statistic = Literal["mean", "iqm"]


def estimate_columns(
    run_scores: xr.DataArray, flags: Columns, statistic: Statistic, confidence: float
) -> Columns:
    """Return `statistic` over seeds with its interval, followed by the counts of runs."""
    if not isinstance(statistic, str) or statistic not in ESTIMATORS:
        raise ValueError(f'statistic must be "mean" or "iqm", not {statistic!r}')
    columns = ESTIMATORS[statistic](run_scores, confidence) | count_runs(run_scores, flags)
    if "completed" in flags:
        columns["partial_mean"] = run_status.compute_partial_mean(run_scores, flags)
    return columns


def estimate_metric(
    results: xr.Dataset, metric: str, score: scores.Score, statistic: Statistic, confidence: float
) -> Columns:
    """Return `estimate_columns` for the scores of `metric`, and the count of censored runs."""
    run_scores, flags = scores.compute_scores(results, metric, score), run_status.get_flags(results)
    columns = estimate_columns(run_scores, flags, statistic, confidence)
    censored = scores.find_censored_runs(results, metric, score)
    return columns if censored is None else columns | {"censored": censored.sum("seed")}


def count_runs(run_scores: xr.DataArray, flags: Columns) -> Columns:
    """Count the runs that have a score or diverged, and those with each flag."""
    flags = {"runs": run_scores.notnull() | flags["diverged"]} | flags
    if "completed" in flags:
        flags["unfinished"] = ~flags["completed"]
    return {name: flag.sum("seed") for name, flag in flags.items()}


def build_table(columns: Columns) -> pd.DataFrame:
    """Build a table with a row per setting, and per component of a vector record."""
    template = xr.broadcast(columns["diverged"], columns["runs"])[0]
    index = template.to_series().index if template.dims else pd.RangeIndex(1, name="setting")
    data = {name: x.variable.set_dims(template.sizes).values.ravel() for name, x in columns.items()}
    return pd.DataFrame(data, index)


def label_rows(table: pd.DataFrame, results: xr.Dataset) -> pd.DataFrame:
    """Add the settings of a list of configurations, and whether their selection is provisional."""
    if run_status.PROVISIONAL_ATTRIBUTE in results.attrs:
        table = table.assign(provisional=True)
    if not settings.get_config_keys(results):
        return table
    rows = settings.tabulate_configurations(results).loc[table.index.get_level_values("config")]
    return prepend_settings(rows.set_axis(table.index), table)


def prepend_settings(labels: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Join the columns, adding `_setting` to the name of a setting that `table` also uses."""
    renamed = labels.rename(columns={name: f"{name}_setting" for name in table.columns})
    return pd.concat([renamed, table], axis=1)
