"""Draw lines with confidence bands. Successive calls can add to one `Axes`."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D

# Okabe and Ito's palette, which colour-blind readers can distinguish, without its pale yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_MARKERS = ("o", "s", "^", "D", "v")


class Series(NamedTuple):
    """The data of one line.

    Attributes:
        x: The coordinate of each point.
        mean: The mean over runs at each point.
        margin: Half the width of the confidence interval at each point.
        settings: The label of each setting.
        varied: The settings that are labelled even if all lines share their value.
        run_count: The number of runs in the mean.
        note: A legend suffix that counts the runs that have no value.
        is_scatter: Whether the points are separate configurations, which no line joins.
        thin_curves: The curves of the configurations whose median is `mean`.
        is_partial: Whether each point has unfinished runs, which makes its marker hollow. None if
            no point has.
        unstable_x: The coordinates of points that are omitted, and marked at the top of the axes.
        caption: Text for the legend's title.
        has_label: False to omit the line from the legend.
    """

    x: np.ndarray
    mean: Float[np.ndarray, " X"]
    margin: Float[np.ndarray, " X"]
    settings: dict[str, str]
    varied: set[str]
    run_count: int
    note: str
    is_scatter: bool = False
    thin_curves: Float[np.ndarray, "configurations X"] | None = None
    is_partial: Bool[np.ndarray, " X"] | None = None
    unstable_x: np.ndarray | None = None
    caption: str = ""
    has_label: bool = True


class _Entry(NamedTuple):
    series: Series
    dash_index: int
    label: str  # as last generated, to detect one that the user has set


# The values hold no artist, which would keep its figure alive.
_ENTRIES: WeakKeyDictionary[Line2D, _Entry] = WeakKeyDictionary()


def add_lines(ax: Axes, all_series: Sequence[Series], shape: Sequence[int], marker: str) -> None:
    """Draw lines in unused styles, and update the scale, bands and legend of the whole Axes.

    Args:
        ax: The axes, which may have lines from earlier calls.
        all_series: One per point of a grid of settings, in row-major order. Empty ones are skipped.
        shape: The shape of that grid.
        marker: Matplotlib's marker for each point.
    """
    for series, (colour, dash_index) in zip(all_series, _generate_styles(ax, shape), strict=True):
        if series.x.size or series.note:
            line = _draw_line(ax, series, colour, dash_index, marker)
            _ENTRIES[line] = _Entry(series, dash_index, str(line.get_label()))
    if lines := [line for line in ax.lines if line in _ENTRIES]:
        means = np.concatenate([_ENTRIES[line].series.mean for line in lines])
        if spans_decades(means, 1e3):
            ax.set_yscale("log")
        elif len(lines) > len(all_series) and (means <= 0).any() and ax.get_yscale() == "log":
            ax.set_yscale("linear")  # an earlier call's log scale would hide these lines
        _redraw_bands(ax, lines)
        _update_legend(ax, lines)


def spans_decades(values: np.ndarray, ratio: float) -> bool:
    """Return whether the finite values are positive, with max / min above `ratio`."""
    if values.dtype.kind not in "iuf":
        return False
    finite = values[np.isfinite(values)]
    return finite.size > 0 and finite.min() > 0 and finite.max() / ratio > finite.min()


def _draw_line(ax: Axes, series: Series, colour: Any, dash_index: int, marker: str) -> Line2D:
    style: dict[str, Any] = {"marker": marker, "linestyle": _get_dashes(dash_index)}
    if series.thin_curves is not None:
        segments = [np.column_stack([series.x, curve]) for curve in series.thin_curves]
        alpha = np.clip(1.2 / len(segments) ** 0.5, 0.05, 0.5)
        ax.add_collection(LineCollection(segments, color=colour, linewidth=0.6, alpha=alpha))
        style |= {"linewidth": 2.2, "zorder": 3}
    elif series.is_scatter:
        style = {"marker": _MARKERS[dash_index % len(_MARKERS)], "linestyle": ""}
    (line,) = ax.plot(series.x, series.mean, color=colour, markersize=4, **style)
    if style["marker"] and series.is_partial is not None:
        points = series.x[series.is_partial], series.mean[series.is_partial]
        ax.scatter(*points, 24, marker=style["marker"], fc="white", ec=colour, zorder=3)
    if series.unstable_x is not None and series.unstable_x.size:
        heights, transform = np.ones(series.unstable_x.size), ax.get_xaxis_transform()
        ax.plot(series.unstable_x, heights, "x", color=colour, transform=transform, clip_on=False)
    return line


def _generate_styles(ax: Axes, shape: Sequence[int]) -> Iterator[tuple[Any, int]]:
    """Yield a colour and a dash index per line. Dashes encode the first of several settings."""
    dash_count = shape[0] if len(shape) > 1 and shape[0] <= len(_DASHES) else 1
    colour_count = int(np.prod(shape)) // dash_count
    used_colours = {to_hex(line.get_color()) for line in ax.lines}
    colours: Any = [colour for colour in COLOURS if to_hex(colour) not in used_colours]
    first_dash = 0
    if len(colours) < colour_count:  # colours must repeat, so the dashes continue instead
        used_dashes = [_ENTRIES[line].dash_index if line in _ENTRIES else 0 for line in ax.lines]
        first_dash, colours = max(used_dashes, default=-1) + 1, COLOURS
    if len(colours) < colour_count:
        colours = plt.get_cmap("viridis")(np.linspace(0, 0.9, colour_count))
    for dash_index, colour in itertools.product(range(dash_count), colours[:colour_count]):
        yield colour, first_dash + dash_index


def _get_dashes(index: int) -> Any:
    return _DASHES[index] if index < len(_DASHES) else (0, (6, 1.5) + (1, 1.5) * (index - 2))


def _redraw_bands(ax: Axes, lines: list[Line2D]) -> None:
    lines_by_band = {f"band_{id(line)}": line for line in lines}
    for band in [band for band in ax.collections if band.get_gid() in lines_by_band]:
        band.remove()
    for band_id, line in lines_by_band.items():
        x, mean, margin, *_ = series = _ENTRIES[line].series
        low, high = mean - margin, mean + margin
        if ax.get_yscale() == "log":  # the same interval to first order, but it stays above 0
            with np.errstate(all="ignore"):
                low = mean * (mean / high)
        style: dict[str, Any] = {"color": line.get_color(), "gid": band_id}
        # A band would not show the interval of a finished point between two unfinished ones.
        if series.is_scatter or series.is_partial is not None:
            ax.vlines(x, low, high, linewidth=1, alpha=0.35, **style)
        else:
            ax.fill_between(x, low, high, linewidth=0, alpha=0.2, **style)


def _update_legend(ax: Axes, lines: list[Line2D]) -> None:
    """Label each line with the settings that not all lines share, and give the number of runs."""
    entries = [_ENTRIES[line] for line in lines]
    shared = set.intersection(*(set(entry.series.settings.items()) for entry in entries))
    run_counts = {entry.series.run_count for entry in entries}
    has_title = False
    for line, entry in zip(lines, entries, strict=True):
        series = entry.series
        parts = [
            f"{name} {value}" if name else value
            for name, value in series.settings.items()
            if name in series.varied or (name, value) not in shared
        ]
        has_title |= bool(parts) and len(run_counts) == 1
        if not parts or len(run_counts) > 1:
            parts.append(_format_run_count(series.run_count))
        label = ", ".join(parts) + (f" ({series.note})" if series.note else "")
        if series.has_label and line.get_label() == entry.label:
            line.set_label(label)
            _ENTRIES[line] = entry._replace(label=label)
    is_grouped = any(x.series.is_scatter or x.series.thin_curves is not None for x in entries)
    unit = "configuration" if is_grouped else "line"
    titles = [f"{_format_run_count(min(run_counts))} per {unit}"] if has_title else []
    captions = dict.fromkeys(entry.series.caption for entry in entries if entry.series.caption)
    _draw_legend(ax, "\n".join([*titles, *captions]), is_wide=is_grouped or bool(captions))


def _draw_legend(ax: Axes, title: str, *, is_wide: bool) -> None:
    """Draw the legend outside the axes if it would cover lines: above if wide, beside if long."""
    count, placement = len(ax.get_legend_handles_labels()[1]), dict[str, Any]()
    if is_wide and count <= 8:
        placement = {"loc": "lower left", "bbox_to_anchor": (0, 1.01), "alignment": "left"}
    elif count > 4:
        placement = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": -(-count // 24)}
    legend = ax.legend(title=title or None, title_fontsize="small", fontsize="small", **placement)
    for text in legend.get_texts():
        if is_wide:  # a legend much wider than the axes would shrink them
            text.set_text(textwrap.fill(text.get_text(), 72, subsequent_indent="    "))
        text.set_parse_math(False)  # a label may contain "$"


def _format_run_count(run_count: int) -> str:
    return "1 run" if run_count == 1 else f"{run_count:,} runs"
