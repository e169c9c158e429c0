"""`fhjax summary`: print a result's summary table, and write it as CSV."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

import fhjax as fh
from fhjax.analysis import run_status, scores, settings, tables
from fhjax.analysis.comparison import has_settings_to_select
from fhjax.analysis.scores import Score
from fhjax.analysis.tables import Statistic
from fhjax.sweeps import storage


def run_command(arguments: Namespace) -> None:
    """Load `arguments.result`, print its summary, and write it to `arguments.csv` if set."""
    options = {name: vars(arguments)[name] for name in ("score", "statistic", "by")}
    results = load_finished_runs(arguments.result)
    table = print_summary(results, arguments.metric, **options)
    print_earlier_result(results, arguments.result)
    if arguments.csv is not None:
        if arguments.csv.suffix == ".nc":
            raise ValueError(f"--csv {arguments.csv} has a result file's suffix: use .csv")
        arguments.csv.parent.mkdir(parents=True, exist_ok=True)
        table.astype(object).map(_escape_formula).to_csv(arguments.csv, index=False)


def load_finished_runs(path: Path) -> xr.Dataset:
    """Load a sweep's runs so far. The result has `completed` only if some are unfinished."""
    results = fh.load(path, partial=True)
    if not results["completed"].all():
        return results
    results = results.drop_vars("completed")
    return results.rename({"completed_": "completed"} if "completed_" in results else {})


def print_earlier_result(results: xr.Dataset, directory: Path) -> None:
    """If `results` is partial, name the file of any finished result in the same `directory`."""
    if scores.is_partial(results) and (file := directory / storage.FILE_NAME).exists():
        print(f"\nFor the last sweep that finished here, pass {file}")


def resolve_algorithm_setting(results: xr.Dataset, metric: str, by: str | None) -> str | None:
    """Return the setting whose values are compared, or None if no comparison applies."""
    if by is not None:
        settings.check_setting(results, by)
        if not can_select_best(results, metric):
            metrics = ", ".join(name for name in scores.IS_MAXIMIZED if name in results)
            raise ValueError(f"--by needs two seeds, and --metric to be one of {metrics}")
        return by
    by = settings.find_algorithm_setting(results)
    # Any other text setting, such as the environment's name, need not name algorithms.
    if by not in settings.ALGORITHM_SETTINGS or not can_select_best(results, metric):
        return None
    return by if len(set(results[by].values)) > 1 else None


def can_select_best(results: xr.Dataset, metric: str) -> bool:
    """Return whether there are settings, seeds to hold out, and a direction for `metric`."""
    has_settings = bool(settings.get_setting_dims(results))
    return has_settings and results.sizes["seed"] > 1 and metric in scores.IS_MAXIMIZED


def print_summary(
    results: xr.Dataset,
    metric: str | None,
    score: Score = "mean",
    statistic: Statistic = "mean",
    by: str | None = None,
) -> pd.DataFrame:
    """Print the score by setting and the best setting, and return the first table."""
    metric = scores.resolve_metric(results, metric, allow_vector=True)
    by = resolve_algorithm_setting(results, metric, by)
    options: dict[str, Any] = {"score": score, "statistic": statistic}
    summary = fh.analysis.summary(results, metric, **options)
    has_index = settings.get_setting_dims(results) or scores.get_component_dims(results, metric)
    table = _reset_index(summary) if has_index else summary
    print(f"{metric}: {_describe_estimate(results, score, statistic)}, with its 95% interval")
    _print_table(table.drop(columns="standard_error"))
    if exploded_count := int(run_status.find_exploded_runs(results).sum()):
        print(f"{exploded_count:,} of the runs exploded: they end finite, but far out of scale")
    if progress := run_status.describe_progress(results):
        print(f"{progress}. Short runs finish first, so partial_mean is biased")
    if by is not None and has_settings_to_select(results, by):
        _print_best(_reset_index(fh.analysis.best_setting(results, metric, by=by, **options)))
    elif can_select_best(results, metric):
        _print_best(fh.analysis.best_setting(results, metric, **options))
    if by is not None:
        _print_contrasts(fh.analysis.compare_algorithms(results, metric, by=by, **options))
    return table


def _describe_estimate(results: xr.Dataset, score: Score, statistic: Statistic) -> str:
    unit = scores.get_time_dim(results)
    span = f"{results[unit].values[-1]:,} {unit}s"
    texts: dict[Score, str] = {"mean": f"mean over {span}", "final": f"final value after {span}"}
    text = texts.get(score) or f"mean over the {scores.describe_score(score)} {span}"
    return text if statistic == "mean" else f"interquartile mean of the runs' {text}"


def _print_best(best: pd.DataFrame) -> None:
    print("\nThe best setting, chosen on half of the seeds and scored on the other half")
    _print_table(best.drop(columns=["standard_error", "on_edge", "candidates"]))
    if "unfinished" in best and best["provisional"].any():
        print(
            "A row with unfinished runs is provisional, as a setting still to finish may be better"
        )
    elif not best["candidates"].all():
        print("A row has no setting if every one has a run that diverged, exploded or has no score")
    if boundary_axes := sorted({name for names in best["on_edge"] for name in names.split()}):
        print(f"On the grid's edge, so a wider grid may do better: {', '.join(boundary_axes)}")


def _print_contrasts(comparison: pd.DataFrame) -> None:
    contrasts = comparison.loc[:, "difference":].dropna(how="all")  # type: ignore[misc]
    if len(contrasts):
        baseline = comparison["baseline"].iloc[0]
        print(f"\nAgainst {baseline}: the paired difference, and the probability of a better run")
        _print_table(_reset_index(contrasts))


def _reset_index(table: pd.DataFrame) -> pd.DataFrame:
    return tables.prepend_settings(table.index.to_frame(), table)


def _print_table(table: pd.DataFrame) -> None:
    # A setting that a configuration lacks is blank, unlike an estimate that is NaN.
    estimate_index = next((i for i, name in enumerate(table) if name in ("mean", "iqm")), 0)
    blanked = {
        name: column.astype(object).map(_format_setting)
        for name, column in table.iloc[:, :estimate_index].items()
        if column.hasnans
    }
    print(table.assign(**blanked).to_string(index=False, float_format="{:.5g}".format))


def _format_setting(value: object) -> str:
    return "" if pd.isna(value) else f"{value:.5g}" if isinstance(value, float) else str(value)


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
