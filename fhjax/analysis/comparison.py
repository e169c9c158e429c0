"""Compare algorithms, each at its own best setting."""

import numpy as np
import pandas as pd
import xarray as xr

from fhjax.analysis import scores, settings, statistics, tables
from fhjax.analysis.scores import Score
from fhjax.analysis.selection import Selection, select_best
from fhjax.analysis.tables import Statistic
from fhjax.sweeps.labels import select_labels


def compare_algorithms(
    results: xr.Dataset,
    metric: str | None = None,
    *,
    by: str | None = None,
    baseline: object = None,
    score: Score = "mean",
    statistic: Statistic = "mean",
    maximize: bool | None = None,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Compare algorithms at their own best settings, on seeds that did not select those settings.

    Every setting other than `by` is optimised, so first select one value of any setting that
    describes the task. If each algorithm has one setting, all seeds score it.

    Args:
        results: A dataset from `sweep` or `load`, or a selection from it.
        metric: The name of a scalar record. The default is that of `summary`.
        by: The setting that names the algorithm. Defaults to `algorithm`, `learner`, or the only
            setting whose values are text.
        baseline: The value of `by` that the others are compared with. Defaults to the first.
        score: As in `summary`.
        statistic: As in `summary`.
        maximize: Whether a higher metric is better. Required for a user-defined record.
        confidence: The coverage of each interval.

    Returns:
        A row per algorithm, with the columns of `best_setting` and a comparison with `baseline` on
        the held-out seeds: the mean paired `difference` with `difference_low`, `difference_high`
        and `p_value`, and the `probability` of improvement with `probability_low` and
        `probability_high`. These are NaN if either algorithm has no estimate.
    """
    selection = select_per_algorithm(results, metric, by, maximize, score, statistic)
    (by,), runs = settings.get_setting_dims(selection.runs), selection.runs
    baseline = runs[by].values[0] if baseline is None else baseline
    baseline = select_labels(runs, {by: baseline})[by].item()
    arguments = runs, {}, {by: baseline}, selection.metric, confidence  # type: ignore[var-annotated]
    difference = statistics.paired_difference(*arguments, score=score)
    probability = statistics.estimate_improvement_probability(
        *arguments, score=score, maximize=maximize
    )
    contrasts = pd.DataFrame(
        {
            "difference": difference["mean"],
            "difference_low": difference["low"],
            "difference_high": difference["high"],
            "p_value": difference["p_value"],
            "probability": probability["probability"],
            "probability_low": probability["low"],
            "probability_high": probability["high"],
        }
    )
    values, table = selection.tabulate(confidence)
    is_baseline, is_conclusive = runs[by].values == baseline, selection.is_conclusive
    contrasts.loc[is_baseline | ~is_conclusive | ~is_conclusive[is_baseline].all()] = np.nan
    table = pd.concat([table.assign(baseline=baseline), contrasts], axis=1)
    return tables.prepend_settings(values, table)


def select_per_algorithm(
    results: xr.Dataset,
    metric: str | None,
    by: str | None,
    maximize: bool | None,
    score: Score,
    statistic: Statistic,
) -> Selection:
    """Select the best point for each value of `by`, as `compare_algorithms` describes."""
    scores.check_runs(results)
    if (by := settings.find_algorithm_setting(results) if by is None else by) is None:
        names = settings.get_setting_names(results)
        raise ValueError(f"set by= to the setting that names the algorithm, one of {names}")
    settings.check_setting(results, by)
    splits_seeds = has_settings_to_select(results, by)
    return select_best(results, metric, None, [by], maximize, score, statistic, splits_seeds)


def has_settings_to_select(results: xr.Dataset, by: str) -> bool:
    """Return whether some value of `by` has more than one setting."""
    return bool(settings.tabulate_settings(results)[by].duplicated().any())
