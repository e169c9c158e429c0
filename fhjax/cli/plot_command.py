"""`fhjax plot`: write every figure that applies to a result."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from fhjax import analysis
from fhjax.analysis import run_status, scores, settings
from fhjax.analysis.scores import Score
from fhjax.analysis.tables import Statistic
from fhjax.cli.figure_files import is_generated_figure, save_figure
from fhjax.cli.summary_command import (
    can_select_best,
    load_finished_runs,
    print_earlier_result,
    resolve_algorithm_setting,
)

_WIDTH, _HEIGHT = 7, 4.5  # inches per panel; bbox_inches="tight" adds room for the legend


def run_command(arguments: Namespace) -> None:
    """Load `arguments.result` and write its figures."""
    results, source = load_finished_runs(arguments.result), arguments.result
    output_directory = arguments.out or (source if source.is_dir() else source.parent)
    options = {name: vars(arguments)[name] for name in ("score", "statistic", "by")}
    names = write_figures(results, arguments.metric, output_directory, **options)
    print(f"Wrote {', '.join(names)} to {output_directory}")
    if progress := run_status.describe_progress(results):
        print(progress)
    print_earlier_result(results, source)


def write_figures(
    results: xr.Dataset,
    metric: str | Sequence[str] | None,
    output_directory: Path,
    overwrite: bool = False,
    *,
    score: Score = "mean",
    statistic: Statistic = "mean",
    by: str | None = None,
) -> list[str]:
    """Write the figures of `results`, and return their file names.

    The first metric selects the best settings. With `overwrite`, also delete the generated figures
    that do not apply to `results`.
    """
    metrics, axes = scores.resolve_metrics(results, metric), settings.get_setting_dims(results)
    by = resolve_algorithm_setting(results, metrics[0], by)
    options: dict[str, Any] = {"score": score, "statistic": statistic}
    keys, selected = settings.get_config_keys(results), results
    # One line per setting is unreadable on a large grid, so select the best along the last axis.
    # A partial result has no best yet.
    if len(axes) > 1 and can_select_best(results, metrics[0]) and not scores.is_partial(results):
        selected = analysis.held_out_best(results, metrics[0], axes[-1], **options)
    colours: dict[str, Any] = {"by": by if by in settings.get_config_keys(selected) else None}
    varied_keys = [key for key in keys if len(pd.unique(results[key].values)) > 1]
    x_names = [key for key in varied_keys if key != by] or varied_keys or axes[-1:]
    panels: dict[str, list[Callable[..., object]]] = {
        "learning_curves.png": [
            partial(analysis.plot_learning_curves, selected, metrics, **colours)
        ],
        "sensitivity.png": [
            partial(analysis.plot_sensitivity, results, metrics, x, score=score, **colours)
            for x in x_names
        ],
        "error_by_horizon.png": [partial(analysis.plot_error_by_horizon, selected)]
        * ("horizon_error" in results),
        "comparison.png": [partial(analysis.plot_comparison, results, metrics[0], by=by, **options)]
        * (by is not None),
    }
    # All figures are drawn first, so that an invalid option writes none.
    figures = {name: _draw_panels(plots) for name, plots in panels.items() if plots}
    for name in panels.keys() - figures.keys() if overwrite else ():
        if is_generated_figure(output_directory / name):
            (output_directory / name).unlink()
    return [
        save_figure(figure, output_directory / name, bbox_inches="tight").name
        for name, figure in figures.items()
    ]


def _draw_panels(plots: list[Callable[..., object]]) -> Figure:
    """Draw each plot on its own axes, in one column."""
    figure = Figure(figsize=(_WIDTH, _HEIGHT * len(plots)))
    if len(plots) > 1:
        figure.set_layout_engine("constrained")
    for plot, (ax,) in zip(plots, figure.subplots(len(plots), squeeze=False), strict=True):
        plot(ax=ax)
    return figure
