"""The off-policy benchmark's tables and figures, from synthetic outcomes."""

import numpy as np
import pytest
import xarray as xr

from experiments.off_policy import figures, tables, tuning
from experiments.off_policy.methods import ABLATIONS, METHODS, RECIPE
from experiments.off_policy.tasks import TASKS

ERRORS = {"TDC": [0.1, 0.3], RECIPE: [0.1, 0.5], "FHTD": [0.05, 0.05], "TD": [np.inf, 1.0]}


def create_outcome(method_name):
    """The lowest tuning error is at the fourth value of `step_size` and the first of the others."""
    grid = METHODS[method_name].grid
    tuning_errors = xr.DataArray(np.ones([len(x) for x in grid.values()]), coords=grid)
    tuning_errors[3], tuning_errors[-1] = 0.5, np.inf
    errors = xr.DataArray(ERRORS.get(method_name, [2e3, 4e3]), dims="seed")
    curve = xr.DataArray([1.0, errors.mean()], coords={"step": [0, 10]})
    return tuning.Outcome(tuning_errors, tuning.select_settings(tuning_errors), curve, errors)


@pytest.fixture(scope="module")
def outcomes():
    by_method = {name: create_outcome(name) for name in METHODS}
    return {
        (task, name): outcome
        for task in TASKS
        for name, outcome in by_method.items()
        if task == "Baird" or name not in ABLATIONS
    }


def test_tables_compare_the_recipe_with_the_best_rival(outcomes):
    lines = tables.format_tables(outcomes, {"TD": 31.4}).splitlines()
    cells_by_method = {
        "FHTD": "**0.0500**",  # the lowest error, but not a rival's
        "TD": "inf",
        "GTD2": "3e3",
        "TDC": "-9, l 0, e 0.25",
    }
    for name, cell in cells_by_method.items():
        assert f"| {name} |" + f" {cell} |" * len(TASKS) in lines
    # The paired residuals are -0.05 and 0.05, whose standard error is 0.25 times TDC's error.
    assert "| Boyan | TDC | 0.200 +- 0.10 | 0.300 +- 0.20 | 1.50 +- 0.25 |" in lines
    assert {"|  | Baird |", "| No limit | 3e3 |", "| CPU ns | 31 |"} <= set(lines)


@pytest.mark.parametrize(
    ("plot", "x", "y"),
    [
        (figures.plot_learning_curves, [0, 10], [1, 1e9]),
        (figures.plot_sensitivity, range(-12, 1), [1, 1, 1, 0.5, *[1] * 8, 1e9]),
    ],
)
def test_figure_has_a_line_for_each_method_on_each_task(plot, x, y, outcomes, monkeypatch):
    saved = []  # rendering takes seconds
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda self, *_, **__: saved.append(self)
    )
    plot(outcomes, None)
    panels = saved[0].axes[:-1]
    assert [ax.get_title() for ax in panels] == list(TASKS)
    for ax in panels:
        lines = {line.get_label(): line.get_xydata() for line in ax.lines}
        assert set(lines) == set(METHODS) - set(ABLATIONS)
        np.testing.assert_allclose(lines["TD"].T, [x, y])
