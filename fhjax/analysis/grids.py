"""Plot values and greedy actions on a grid world."""

from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from fhjax import dp
from fhjax._core.validation import check_type, convert_floats
from fhjax.envs.grid import MOVES, GridWorld

_WALL_COLOUR = "0.75"


def plot_grid(
    env: GridWorld,
    values: Float[ArrayLike, "K S *A"],
    horizons: Sequence[int | None] | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    *,
    held: Sequence[int | None] | None = None,
) -> list[Axes]:
    """Plot each cell's value and any greedy actions, with a panel per horizon.

    Args:
        env: The grid world.
        values: Shape [K, S] or [K, S, 4], as `dp` returns them. For learned values, stack `predict`
            over the states on axis 1.
        horizons: The horizons to draw. Defaults to the last row's.
        ax: One `Axes` for each of `horizons`. Defaults to those of a new figure.
        held: The horizon of each row of `values`, such as a learner's `horizons`. Defaults to
            1, ..., K.

    Returns:
        The axes, one for each of `horizons`.

    Examples:
        >>> import fhjax as fh
        >>> env = fh.envs.slippery_maze()
        >>> values = fh.dp.optimal_action_values(env, horizon=8)
        >>> [ax.get_title() for ax in fh.analysis.plot_grid(env, values, horizons=[2, 8])]
        ['horizon 2', 'horizon 8']
    """
    check_type("env", env, GridWorld, "a grid world")
    value_array = convert_floats("values", values)
    if value_array.shape[1:] not in ((env.num_states,), (env.num_states, 4)):
        raise ValueError(
            f"values must be [horizons, {env.num_states}] or [horizons, {env.num_states}, 4], not "
            f"{value_array.shape}: for one horizon, pass values[None]"
        )
    rows: list[Any] = list(range(1, len(value_array) + 1) if held is None else held)
    horizons = rows[-1:] if horizons is None else horizons
    check_type("horizons", horizons, Iterable, "a list, such as [4, 32]")
    for horizon in horizons:
        if horizon not in rows:
            raise ValueError(f"values has no horizon {horizon}; its last is {rows[-1]}")
    if ax is None:
        height = np.clip(3.6 * env.layout.shape[0] / env.layout.shape[1], 1.5, 6) + 1.3
        figure = plt.figure(figsize=(4.8 * len(horizons), height), layout="constrained")
        ax = figure.subplots(1, len(horizons))
    axes = list(np.ravel(np.array(ax, object)))
    if len(axes) != len(horizons):
        raise ValueError(f"{len(horizons)} horizons need as many Axes, not {len(axes)}")
    for panel, horizon in zip(axes, horizons, strict=True):
        _draw_panel(panel, env, value_array[rows.index(horizon)])
        panel.set(title="infinite horizon" if horizon is None else f"horizon {horizon}")
    return axes


def _draw_panel(ax: Axes, env: GridWorld, values: Float[np.ndarray, "S *A"]) -> None:
    maxima, is_terminal = values.reshape(env.num_states, -1).max(-1), np.asarray(env.terminal)
    is_shown = ~is_terminal & ~np.isnan(maxima)
    cells = np.ma.masked_where((env.layout < 0) | ~is_shown[env.layout], maxima[env.layout])
    norm = Normalize(cells.min(), cells.max())
    image = ax.imshow(cells, plt.get_cmap("viridis").with_extremes(bad=_WALL_COLOUR), norm)
    ax.figure.colorbar(image, ax=ax, label="value", shrink=0.85)
    y, x = np.nonzero(env.layout >= 0)  # each state's row and column
    handles: list[Any] = [Patch(color=_WALL_COLOUR, label="wall")] if (env.layout < 0).any() else []
    handles += ax.plot(x[is_terminal], y[is_terminal], "k*", markersize=10, label="terminal")
    if values.ndim == 2:
        states, actions = np.nonzero(dp.greedy_policy(values) * is_shown[:, None])
        dy, dx = 0.42 * MOVES[actions].T
        colours = np.where(np.asarray(norm(maxima[states])) < 0.55, "white", "black")
        ax.quiver(
            x[states], y[states], dx, dy, color=colours, angles="xy",
            scale_units="xy", scale=1, units="xy", width=0.05, headwidth=4, headlength=4,
            headaxislength=3.5,
        )  # fmt: skip
        handles.append(Line2D([], [], color="k", marker=">", label="greedy action"))
    ax.set(xlabel="column", ylabel="row")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    legend_transform = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
    ax.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=legend_transform,
        ncols=3,
        fontsize="small",
        frameon=False,
    )
