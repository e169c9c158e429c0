"""Statistics over seeds. A run with no value is not dropped: it makes its setting's mean NaN."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd
import xarray as xr
from scipy import stats

from fhjax.analysis import estimators, run_status, scores, settings, tables
from fhjax.analysis.scores import Score
from fhjax.analysis.tables import Statistic


def summary(
    results: xr.Dataset,
    metric: str | None = None,
    confidence: float = 0.95,
    *,
    score: Score = "mean",
    statistic: Statistic = "mean",
) -> pd.DataFrame:
    """Estimate each setting's mean score, with a confidence interval.

    By default, a run's score is its mean over episodes for an episode's length or return, and
    otherwise its mean over time. Over n seeds:

        low, high = mean -/+ t(n - 1, (1 + confidence) / 2) * std / sqrt(n)

    Args:
        results: A dataset from `sweep` or `load`, or a selection from it.
        metric: The name of a record. Defaults to `value_error` if every setting has it, and
            otherwise to `episode_return`, or to `episode_length` if every reward is -1.
        confidence: The coverage of the interval from `low` to `high`.
        score: How a run's records become one number: "mean", "final" for the last point of its
            curve, or a fraction such as 0.1 for the mean over that last part of the run.
        statistic: "mean", or "iqm" for the interquartile mean, which is the mean of the middle half
            of the runs. It is also the name of the estimate's column.

    Returns:
        A row per setting, and per component of a vector record, with the columns `mean`, `low`,
        `high`, `standard_error`, `std` (of the scores), `runs` (that have a value or diverged),
        `diverged`, `exploded` (finite, but ending far out of scale), and `final` (the last point of
        the mean learning curve). With `steps`, `censored` counts the runs that ended no episode.
        A list of configurations adds a column per setting. A partial result adds `completed`,
        `unfinished` and the biased `partial_mean`, and has no estimate where a run is unfinished.

    Examples:
        >>> import fhjax as fh
        >>> def create_trial(step_size):
        ...     learner = fh.fhtd(fh.tabular(5), horizon=4, step_size=step_size)
        ...     return fh.Trial(fh.envs.random_walk(5), learner, fh.uniform_policy())
        >>> grid = {"step_size": [0.001, 0.1]}
        >>> results = fh.sweep(create_trial, grid, seeds=10, episodes=50, progress=False)
        >>> table = fh.analysis.summary(results)
        >>> table["mean"].idxmin().item(), table["runs"].tolist()
        (0.1, [10, 10])
    """
    metric = scores.resolve_metric(results, metric, allow_vector=True)
    columns = tables.estimate_metric(results, metric, score, statistic, confidence)
    final = estimators.estimate_mean(scores.compute_scores(results, metric, "final"))["mean"]
    return tables.label_rows(tables.build_table(columns | {"final": final}), results)


def paired_difference(
    results: xr.Dataset,
    first: Mapping[str, object],
    second: Mapping[str, object],
    metric: str | None = None,
    confidence: float = 0.95,
    *,
    score: Score = "mean",
) -> pd.DataFrame:
    """Estimate the difference between two settings' scores, with a paired t-test.

    Runs with the same seed share their random numbers, so pairing them removes common variance.

    Args:
        results: A dataset from `sweep` or `load`, or a selection from it.
        first: Labels by setting, such as `{"horizon": 8}` or `{"config": 3}`.
        second: The labels of the setting whose score is subtracted.
        metric: The name of a scalar record. The default is that of `summary`.
        confidence: The coverage of the interval from `low` to `high`.
        score: As in `summary`.

    Returns:
        The columns of `summary` for the difference, except `final` and `censored`, and a two-sided
        `p_value`. There is a row for each combination of the settings that neither names.
    """
    pair = _score_pair(results, first, second, scores.resolve_metric(results, metric), score)
    columns = tables.estimate_columns(pair.first - pair.second, pair.flags, "mean", confidence)
    t = abs(columns["mean"] / columns["standard_error"])
    p_value = t.copy(data=2 * stats.t.sf(t, results.sizes["seed"] - 1))
    table = tables.build_table(columns | {"p_value": p_value})
    return tables.label_rows(table, pair.labelled_runs)


def estimate_improvement_probability(
    results: xr.Dataset,
    first: Mapping[str, object],
    second: Mapping[str, object],
    metric: str | None = None,
    confidence: float = 0.95,
    *,
    score: Score = "mean",
    maximize: bool | None = None,
) -> pd.DataFrame:
    """Estimate the probability that a run of one setting is better than a run of another.

    For the scores X and Y of independent runs, where higher is better:

        probability = P(X > Y) + P(X = Y) / 2

    Runs with the same seed are not independent, so the estimate compares only different seeds.

    Args:
        results: A dataset from `sweep` or `load`, or a selection from it.
        first: Labels by setting, such as `{"horizon": 8}` or `{"config": 3}`.
        second: The labels of the setting to improve on.
        metric: The name of a scalar record. The default is that of `summary`.
        confidence: The coverage of the interval from `low` to `high`, which is conservative.
        score: As in `summary`.
        maximize: Whether a higher metric is better. Required for a user-defined record.

    Returns:
        The rows of `paired_difference`, with `probability`, `low`, `high` and the counts of runs.
    """
    metric = scores.resolve_metric(results, metric)
    sign = 1 if scores.resolve_direction(metric, maximize) else -1
    pair = _score_pair(results, first, second, metric, score)
    columns = estimators.estimate_exceedance(sign * pair.first, sign * pair.second, confidence)
    table = tables.build_table(columns | tables.count_runs(pair.first - pair.second, pair.flags))
    return tables.label_rows(table, pair.labelled_runs)


class _Pair(NamedTuple):
    """Two settings' scores, the flags of each seed's two runs, and the runs that label the rows."""

    first: xr.DataArray
    second: xr.DataArray
    flags: estimators.Columns
    labelled_runs: xr.Dataset


def _score_pair(
    results: xr.Dataset,
    first: Mapping[str, object],
    second: Mapping[str, object],
    metric: str,
    score: Score,
) -> _Pair:
    left, right = settings.select_pair(results, first, second)

    def score_runs(runs: xr.Dataset) -> tuple[xr.DataArray, estimators.Columns]:
        """The other coordinates may conflict. They are dropped last, as scores read `num_envs`."""
        flags = {name: x.reset_coords(drop=True) for name, x in run_status.get_flags(runs).items()}
        return scores.compute_scores(runs, metric, score).reset_coords(drop=True), flags

    (left_scores, left_flags), (right_scores, right_flags) = score_runs(left), score_runs(right)
    flags = {
        name: flag & right_flags[name] if name == "completed" else flag | right_flags[name]
        for name, flag in left_flags.items()
    }
    return _Pair(left_scores, right_scores, flags, left if "config" in left.dims else right)
