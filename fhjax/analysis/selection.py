"""Select the best setting on half of the seeds, and score it on the other half."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Int

from fhjax.analysis import run_status, scores, settings, tables
from fhjax.analysis.scores import Score
from fhjax.analysis.tables import Statistic

type Names = str | Iterable[str] | None


def held_out_best(
    results: xr.Dataset,
    metric: str | None = None,
    over: Names = None,
    maximize: bool | None = None,
    *,
    by: Names = None,
    score: Score = "mean",
    statistic: Statistic = "mean",
) -> xr.Dataset:
    """Select the best setting on half of the seeds, and return the other half's runs there.

    The seeds at even indices select, and those at odd indices are returned. A setting at which a
    selection run diverged, exploded or is unfinished is returned only if all settings have one.

    Args:
        results: A dataset from `sweep` or `load`, or a selection from it.
        metric: The name of a scalar record. The default is that of `summary`.
        over: The settings to optimise. Defaults to all.
        maximize: Whether a higher metric is better. Required for a user-defined record.
        by: In place of `over`, the settings not to optimise, such as "algorithm".
        score: As in `summary`.
        statistic: As in `summary`.

    Returns:
        The held-out runs. Each optimised setting becomes a coordinate with the selected value. If
        one setting of a list of configurations is not optimised, it replaces `config` as dimension.

    Raises:
        ValueError: If there are fewer than two seeds.
    """
    runs = select_best(results, metric, over, by, maximize, score, statistic).runs
    progress = run_status.describe_progress(results)
    return runs.assign_attrs({run_status.PROVISIONAL_ATTRIBUTE: progress}) if progress else runs


def best_setting(
    results: xr.Dataset,
    metric: str | None = None,
    over: Names = None,
    maximize: bool | None = None,
    confidence: float = 0.95,
    *,
    by: Names = None,
    score: Score = "mean",
    statistic: Statistic = "mean",
) -> pd.DataFrame:
    """Select the best setting on half of the seeds, and estimate its score on the other half.

    Using disjoint seeds removes selection bias from the reported mean.

    Args:
        results: A dataset from `sweep` or `load`, or a selection from it.
        metric: The name of a scalar record. The default is that of `summary`.
        over: The settings to optimise. Defaults to all.
        maximize: Whether a higher metric is better. Required for a user-defined record.
        confidence: The coverage of the interval from `low` to `high`.
        by: In place of `over`, the settings not to optimise, such as "algorithm".
        score: As in `summary`.
        statistic: As in `summary`.

    Returns:
        A row for each combination of the settings that are not optimised. It has the selected value
        of each other setting, the columns of `summary` except `final`, `on_edge` (the numeric
        settings whose selected value is their minimum or maximum), and `candidates` (the number of
        settings whose selection runs all finished and were stable). With no candidate, the selected
        values and the estimates are missing. In a partial result, `completed` and `unfinished`
        count the runs of all of a row's settings, and until all have finished the row is
        `provisional` and has no estimate. A setting with the name of another column, such as `std`,
        gets the column `std_setting`.

    Examples:
        >>> import fhjax as fh
        >>> def create_trial(step_size):
        ...     learner = fh.fhtd(fh.tabular(5), horizon=4, step_size=step_size)
        ...     return fh.Trial(fh.envs.random_walk(5), learner, fh.uniform_policy())
        >>> grid = {"step_size": [0.001, 0.1]}
        >>> results = fh.sweep(create_trial, grid, seeds=10, episodes=50, progress=False)
        >>> best = fh.analysis.best_setting(results)
        >>> best[["step_size", "runs", "on_edge"]].values.tolist()
        [[0.1, 5, 'step_size']]
    """
    selection = select_best(results, metric, over, by, maximize, score, statistic)
    return tables.prepend_settings(*selection.tabulate(confidence))


class Selection(NamedTuple):
    """The best point in each group of settings.

    Attributes:
        runs: The held-out runs at those points.
        values: A row per group, with the selected value of each optimised setting.
        diagnostics: A row per group, with the columns of `best_setting` that describe the search.
        metric: The name of the record that was scored.
        score: As in `summary`.
        statistic: As in `summary`.
    """

    runs: xr.Dataset
    values: pd.DataFrame
    diagnostics: pd.DataFrame
    metric: str
    score: Score
    statistic: Statistic

    @property
    def is_conclusive(self) -> np.ndarray:
        """Whether each group has a candidate and no unfinished run."""
        has_finished = self.diagnostics.get("unfinished", 0) == 0
        return ((self.diagnostics["candidates"] > 0) & has_finished).to_numpy()

    def tabulate(self, confidence: float) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the selected values, and the held-out estimates with the diagnostics."""
        options = self.metric, self.score, self.statistic, confidence
        table = tables.build_table(tables.estimate_metric(self.runs, *options))
        table.loc[~self.is_conclusive, self.statistic : "std"] = np.nan  # type: ignore[misc]
        if "partial_mean" in table:  # a row with no candidate names no setting
            table.loc[self.diagnostics["candidates"].to_numpy() == 0, "partial_mean"] = np.nan
        table = table.assign(**self.diagnostics.set_axis(table.index))
        return self.values.set_axis(table.index), table


def select_best(
    results: xr.Dataset,
    metric: str | None,
    over: Names,
    by: Names,
    maximize: bool | None,
    score: Score,
    statistic: Statistic,
    splits_seeds: bool = True,
) -> Selection:
    """Select the best point of each group, with the arguments of `held_out_best`.

    `splits_seeds` may be False where each group has one point, as no selection can then be biased.
    """
    metric, group_names = scores.resolve_metric(results, metric), _resolve_groups(results, over, by)
    if results.sizes["seed"] < 2:
        raise ValueError("selecting a setting and scoring it on other seeds needs two seeds")
    sign = -1 if scores.resolve_direction(metric, maximize) else 1
    halves = [results.isel(seed=slice(start, None, 2)) for start in (0, 1)]
    selection_runs, held_out = halves if splits_seeds else (results, results)
    points = settings.tabulate_settings(results)
    grouped = points.groupby(group_names or np.zeros(len(points)), sort=False, dropna=False)
    groups = grouped.ngroup().to_numpy()

    rows = tables.build_table(tables.estimate_metric(selection_runs, metric, score, statistic, 0))
    is_candidate = (np.isfinite(rows[statistic]) & (rows["exploded"] == 0)).to_numpy()
    costs = sign * rows[statistic].fillna(rows.get("partial_mean", np.nan))
    order = np.lexsort((costs.to_numpy(), ~is_candidate, groups))  # NaN sorts last
    best = order[np.unique(groups[order], return_index=True)[1]]

    counts = {"candidates": is_candidate}
    if scores.is_partial(results):
        completed = results["completed"].transpose(*results["diverged"].dims).sum("seed")
        counts["completed"] = completed.values.ravel()
        counts["unfinished"] = results.sizes["seed"] - counts["completed"]
    diagnostics = pd.DataFrame(counts).groupby(groups).sum()
    if scores.is_partial(results):
        diagnostics["provisional"] = diagnostics["unfinished"] > 0
    optimised = points.drop(columns=group_names)
    has_candidate = diagnostics["candidates"].to_numpy() > 0
    on_edge = _find_edges(optimised, groups, best)
    diagnostics.insert(0, "on_edge", np.where(has_candidate, on_edge, ""))

    runs = _select_points(held_out, points.iloc[best], group_names)
    # Several keys of a list of configurations are not in the table's index, so they are columns.
    values = points.iloc[best].drop(columns=settings.get_setting_dims(runs)).astype(object)
    values.loc[~has_candidate, [name for name in values if name not in group_names]] = None
    return Selection(runs, settings.restore_dtypes(values), diagnostics, metric, score, statistic)


def _resolve_groups(results: xr.Dataset, over: Names, by: Names) -> list[str]:
    """Return the settings that are not optimised."""
    if over is not None and by is not None:
        raise ValueError("pass over= for the settings to optimise or by= for the others, not both")
    given = over if by is None else by
    names = [] if given is None else [given] if isinstance(given, str) else list(given)
    for name in names:
        settings.check_setting(results, name)
    if over is None:
        return names
    keys = settings.get_config_keys(results)
    if "config" in names:
        names += keys
    elif set(keys) & set(names):
        names.append("config")
    return [name for name in settings.get_setting_names(results) if name not in names]


def _find_edges(
    optimised: pd.DataFrame, groups: Int[np.ndarray, " P"], best: Int[np.ndarray, " G"]
) -> list[str]:
    """Name the numeric settings whose value at `best` is the minimum or maximum of its group."""
    numeric = optimised.select_dtypes("number").drop(columns="config", errors="ignore")
    numeric = numeric.astype(float)
    low, high = (getattr(numeric.groupby(groups), name)().to_numpy() for name in ("min", "max"))
    selected = numeric.to_numpy()[best]
    is_edge = ((selected == low) | (selected == high)) & (low < high)
    return [" ".join(numeric.columns[row]) for row in is_edge]


def _select_points(runs: xr.Dataset, points: pd.DataFrame, group_names: list[str]) -> xr.Dataset:
    """Select `points`, which are rows of `tabulate_settings` with one per group, in group order."""
    dims = settings.get_setting_dims(runs)
    indices = np.unravel_index(points.index.to_numpy(), [runs.sizes[dim] for dim in dims] or [1])
    keys = [key for key in settings.get_config_keys(runs) if key in group_names]
    keys = [] if "config" in group_names else keys
    sizes: dict[str, int] = {}
    for dim in dims:
        if dim in group_names:
            sizes[dim] = runs.sizes[dim]
        elif dim == "config" and keys:
            sizes[keys[0] if len(keys) == 1 else dim] = -1
    if len(keys) > 1 and len(sizes) > 1:
        raise ValueError(f"cannot group by {group_names}: use one key of the configurations")
    indexers = {
        dim: xr.Variable(list(sizes), index.reshape(list(sizes.values())))
        for dim, index in zip(dims, indices, strict=False)
        if dim not in group_names
    }
    if len(keys) == 1:
        labels = pd.unique(runs[keys[0]].values)
        runs = runs.drop_vars(keys).isel(indexers).assign_coords({keys[0]: labels})
    elif keys:
        runs = runs.isel({dim: indexer.values for dim, indexer in indexers.items()})
    else:
        runs = runs.isel(indexers)
    return runs.transpose(*sizes, ...)
