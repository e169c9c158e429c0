"""The benchmark's learning curves and step-size sensitivity."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from experiments.off_policy.methods import FIXED_HORIZON_METHODS, RECIPE, RIVALS
from experiments.off_policy.tasks import TASKS
from experiments.off_policy.tuning import Outcome, Outcomes
from experiments.report import open_figure

_STYLES = (
    {name: {"color": f"C{index}", "linewidth": 1.2} for index, name in enumerate(RIVALS)}
    | {
        name: {"color": f"C{index}", "linewidth": 1.2, "linestyle": "--"}
        for index, name in enumerate(FIXED_HORIZON_METHODS)
    }
    | {RECIPE: {"color": "black", "linewidth": 2.2}}
)


def plot_learning_curves(outcomes: Outcomes, path: Path) -> None:
    _plot_tasks(outcomes, path, lambda outcome: outcome.curve, "step", "RMSVE")


def plot_sensitivity(outcomes: Outcomes, path: Path) -> None:
    def get_lowest_errors(outcome: Outcome) -> xr.DataArray:
        errors = outcome.tuning_errors
        lowest = errors.min([dim for dim in errors.dims if dim != "step_size"])
        return lowest.assign_coords(step_size=np.log2(lowest["step_size"]))

    _plot_tasks(outcomes, path, get_lowest_errors, "log2(step size)", "mean RMSVE")


def _plot_tasks(
    outcomes: Outcomes,
    path: Path,
    get_line: Callable[[Outcome], xr.DataArray],
    x_label: str,
    y_label: str,
) -> None:
    with open_figure(path, 4, row_count=2, panel_size=(3.0, 3.4)) as axes:
        for ax, (task_name, task) in zip(axes.flat[:-1], TASKS.items(), strict=True):
            lines = {name: get_line(outcomes[task_name, name]) for name in _STYLES}
            initial_error = task.compute_initial_error()
            for name, line in lines.items():
                errors = line.clip(1e-9, 1e9)  # so that a line leaves the axes where it diverges
                ax.semilogy(line[line.dims[0]], errors, label=name, **_STYLES[name])
            low = max(0.85 * min(line.min() for line in lines.values()), 1e-3 * initial_error)
            is_wide = initial_error > 100 * low
            high = initial_error * (100 if is_wide else 1.3)
            ax.set(title=task_name, xlabel=x_label, ylim=(low, high))
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            ax.yaxis.set_major_locator(LogLocator(subs=[1] if is_wide else [1, 2, 3, 5, 7]))
            ax.yaxis.set_major_formatter("{x:g}")
            ax.yaxis.set_minor_formatter(NullFormatter())
        for ax in axes[:, 0]:
            ax.set_ylabel(y_label)
        axes[-1, -1].legend(*ax.get_legend_handles_labels(), loc="center", frameon=False)
        axes[-1, -1].set_axis_off()
