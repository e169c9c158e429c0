"""Plot a sweep's result. Bands are 95% Student-t intervals for the mean over seeds."""

import functools
import itertools
from collections.abc import Callable, Sequence

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fhjax.analysis import lines, scores, settings
from fhjax.analysis.scores import Score
from fhjax.analysis.series import SeriesBuilder, format_name

_MAX_COMPONENT_LABELS = 10


def plot_learning_curves(
    results: xr.Dataset,
    metric: str | Sequence[str] | None = None,
    ax: Axes | None = None,
    *,
    by: str | None = None,
) -> Axes:
    """Plot a metric's mean over seeds against time, with a line and a 95% band per setting.

    A list of more than eight configurations gets a thin line for each, and each algorithm's median.

    Args:
        results: A dataset from `sweep` or `load`, or a selection from it.
        metric: The name of a record, or a list of names. A vector gets a line per component, and
            the name of a recorder that returns a dict gets a line per entry. The default is that of
            `summary`.
        ax: The axes to draw on. Defaults to those of a new figure. Earlier lines are kept, and
            share one legend with the new ones.
        by: The setting that groups those lines. The default is that of `compare_algorithms`.

    Returns:
        The axes.

    Examples:
        >>> import fhjax as fh
        >>> def create_trial(step_size):
        ...     learner = fh.fhtd(fh.tabular(5), horizon=4, step_size=step_size)
        ...     return fh.Trial(fh.envs.random_walk(5), learner, fh.uniform_policy())
        >>> grid = {"step_size": [0.001, 0.1]}
        >>> results = fh.sweep(create_trial, grid, seeds=10, episodes=50, progress=False)
        >>> ax = fh.analysis.plot_learning_curves(results)
        >>> ax.get_ylabel(), len(ax.lines)
        ('value error', 2)
    """
    metrics = scores.resolve_metrics(results, metric)
    builder = SeriesBuilder(results, scores.get_time_dim(results), by)
    return _plot_records(builder, metrics, scores.compute_curves, "mean", "", ax)


def plot_sensitivity(
    results: xr.Dataset,
    metric: str | Sequence[str] | None = None,
    x: str = "step_size",
    ax: Axes | None = None,
    *,
    by: str | None = None,
    score: Score = "mean",
) -> Axes:
    """Plot the runs' mean score against one setting, with a line per value of the others.

    A list of configurations gets a point for each one that has the setting.

    Args:
        results: A dataset from `sweep` or `load`, or a selection from it.
        metric: As in `plot_learning_curves`.
        x: The setting on the horizontal axis.
        ax: The axes to draw on. Defaults to those of a new figure.
        by: The setting that colours the points. The default is that of `compare_algorithms`.
        score: As in `summary`.

    Returns:
        The axes.
    """
    metrics = scores.resolve_metrics(results, metric)
    settings.check_setting(results, x)
    compute_scores = functools.partial(scores.compute_scores, score=score)
    ax = _plot_records(SeriesBuilder(results, x, by), metrics, compute_scores, score, "o", ax)
    ax.set_ylabel(f"{scores.describe_score(score)} {ax.get_ylabel()}")
    _format_x_axis(ax, results[x].values, is_sampled=x not in results.dims)
    return ax


def plot_error_by_horizon(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Plot the final value error of each learned horizon, with a line per setting.

    Args:
        results: A dataset from `sweep` or `load`, or a selection from it.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `results` has no `horizon_error`.
    """
    scores.check_runs(results)
    if "horizon_error" not in results:
        raise ValueError("only fixed-horizon prediction on a finite MDP has errors by horizon")
    ax, builder = ax or create_axes(), SeriesBuilder(results, "h")
    lines.add_lines(ax, builder.build_series(results["horizon_error"]), builder.shape, ".")
    ax.set(xlabel="horizon", ylabel="value error at the end", xscale="linear")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def create_axes(width: float = 8, height: float = 4.5) -> Axes:
    """Return the axes of a new figure, whose size is in inches."""
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def _format_x_axis(ax: Axes, labels: np.ndarray, *, is_sampled: bool) -> None:
    """Choose the scale for a setting's values, and include those that have no point."""
    if labels.dtype.kind not in "iuf":
        for text in ax.get_xticklabels():
            text.set_parse_math(False)  # a label may contain "$"
        return
    labels = labels[np.isfinite(labels)]
    ax.update_datalim(np.column_stack([labels, labels]), updatey=False)
    ax.autoscale_view(scaley=False)
    # Uniform samples also span decades, but their median is near the middle of their range.
    if lines.spans_decades(labels, 30) and not (
        is_sampled and np.median(labels) > labels.max() / 3
    ):
        ax.set_xscale("log")


def _plot_records(
    builder: SeriesBuilder,
    metrics: list[str],
    compute_values: Callable[[xr.Dataset, str], xr.DataArray],
    score: Score,
    marker: str,
    ax: Axes | None,
) -> Axes:
    """Draw each component of each metric, at each setting."""
    results, components = builder.results, []
    for metric in metrics:
        values, dims = compute_values(results, metric), scores.get_component_dims(results, metric)
        censored = scores.find_censored_runs(results, metric, score)
        all_indices = list(np.ndindex(*(values.sizes[dim] for dim in dims)))
        label_period = -(-len(all_indices) // _MAX_COMPONENT_LABELS)
        for position, indices in enumerate(all_indices):
            component = values.isel(dict(zip(dims, indices, strict=True)), drop=True)
            label = format_name(metric) + (str(list(indices)) if indices else "")
            all_series = builder.build_series(component, censored, label)
            components.append(
                [series._replace(has_label=position % label_period == 0) for series in all_series]
            )
    shape = [len(components), *builder.shape]
    if len(components) > 4:  # too many for dashes, which encode the first dimension
        components, shape = list(map(list, zip(*components, strict=True))), [*shape[1:], shape[0]]
    ax, shape = ax or create_axes(), [size for size in shape if size > 1]
    lines.add_lines(ax, list(itertools.chain(*components)), shape, marker)
    ax.set(xlabel=format_name(builder.x), ylabel=format_name(",\n".join(metrics)))
    if len(metrics) > 2:
        ax.set_ylabel("value")
    return ax
