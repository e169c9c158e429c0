"""Plot algorithms against each other, each at its own best setting."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from fhjax.analysis import lines, run_status, scores
from fhjax.analysis.comparison import select_per_algorithm
from fhjax.analysis.plots import create_axes
from fhjax.analysis.scores import Score
from fhjax.analysis.selection import Selection
from fhjax.analysis.series import BIAS_CAPTION, SeriesBuilder, format_name
from fhjax.analysis.tables import Statistic


def plot_comparison(
    results: xr.Dataset,
    metric: str | None = None,
    ax: Axes | None = None,
    *,
    by: str | None = None,
    score: Score = "mean",
    statistic: Statistic = "mean",
    maximize: bool | None = None,
) -> Axes:
    """Plot each algorithm at its own best setting, on seeds that did not select that setting.

    The axes get the mean learning curves. A panel on their right gets each held-out run's score,
    and the estimate and 95% interval of `compare_algorithms`.

    Args:
        results: A dataset from `sweep` or `load`, or a selection from it.
        metric: The name of a scalar record. The default is that of `summary`.
        ax: The axes to draw on. Defaults to those of a new figure.
        by: As in `compare_algorithms`.
        score: As in `summary`.
        statistic: As in `summary`.
        maximize: Whether a higher metric is better. Required for a user-defined record.

    Returns:
        The axes of the learning curves.
    """
    selection = select_per_algorithm(results, metric, by, maximize, score, statistic)
    runs, metric, time = selection.runs, selection.metric, scores.get_time_dim(results)
    captions = [run_status.describe_progress(results)]
    captions += [BIAS_CAPTION] if captions[0] else []
    if runs.sizes["seed"] < results.sizes["seed"]:
        captions.insert(0, "Each at its best setting, selected on the other seeds")
    caption = "\n".join(filter(None, captions))
    builder, censored = SeriesBuilder(runs, time), scores.find_censored_runs(runs, metric)
    all_series = builder.build_series(scores.compute_curves(runs, metric), censored)
    for index, series in enumerate(all_series):
        if not selection.is_conclusive[index]:
            is_provisional = selection.diagnostics.iloc[index].get("provisional", False)
            notes = "provisional" if is_provisional else "no setting has a valid score", series.note
            series = series._replace(
                margin=np.full_like(series.mean, np.nan), note=", ".join(filter(None, notes))
            )
        all_series[index] = series._replace(caption=caption)
    ax = ax or create_axes(9.5, 5)
    lines.add_lines(ax, all_series, builder.shape, "")
    ax.set(xlabel=time, ylabel=format_name(metric))
    colours = [line.get_color() for line in ax.lines[-len(all_series) :]]
    _plot_scores(ax, selection, colours)
    return ax


def _split_axes(ax: Axes, relative_width: float) -> Axes:
    """Return new axes on the right of `ax`, within its cell of the figure's grid if it has one."""
    if (cell := ax.get_subplotspec()) is None:
        return ax.inset_axes((1.04, 0, relative_width, 1))
    cells = cell.subgridspec(1, 2, width_ratios=[1, relative_width], wspace=0.04)
    ax.set_subplotspec(cells[0])
    return ax.figure.add_subplot(cells[1])


def _plot_scores(ax: Axes, selection: Selection, colours: list[ColorType]) -> None:
    """Add a panel with each run's score, and each algorithm's estimate and interval."""
    table = selection.tabulate(0.95)[1]
    panel = _split_axes(ax, min(0.1 + 0.1 * len(table), 0.7))
    all_scores = scores.compute_scores(selection.runs, selection.metric, selection.score)
    # An exploded run would flatten all others, and the legend counts it.
    is_exploded = run_status.find_exploded_runs(selection.runs)
    run_scores = all_scores.where(~is_exploded).transpose(..., "seed").values
    offsets = np.linspace(-0.3, -0.12, run_scores.shape[1])
    for index, (colour, (_, row)) in enumerate(zip(colours, table.iterrows(), strict=True)):
        panel.plot(index + offsets, run_scores[index], ".", color=colour, alpha=0.4)
        if not row["exploded"]:
            estimate, margin = row[selection.statistic], row["high"] - row[selection.statistic]
            panel.errorbar(index + 0.1, estimate, margin, fmt="o", color=colour, capsize=4)
    if lines.spans_decades(run_scores, 1e3):
        panel.set_yscale("log")
    labels = [str(label) for label in table.index]
    panel.set_xticks(range(len(table)), labels, parse_math=False)
    if len(labels) > 2 or max(map(len, labels)) > 10:
        for text in panel.get_xticklabels():
            text.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")
    label = f"{scores.describe_score(selection.score)} {format_name(selection.metric)}"
    panel.set_ylabel(label + (" (IQM of runs)" if selection.statistic == "iqm" else ""))
    panel.set_xlim(-0.6, len(table) - 0.4)
    panel.yaxis.set_label_position("right")
    panel.yaxis.tick_right()
