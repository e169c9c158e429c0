"""Exploded and unfinished runs in tables and figures."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import fhjax as fh
from fhjax.cli import main
from fhjax.cli.plot_command import write_figures
from fhjax.cli.summary_command import print_summary
from fhjax.execution.scheduler import Scheduler
from tests.analysis.simulated import build_results, get_labels, mask_unfinished
from tests.support.helpers import make_walk_trial, sweep

RETURNS = np.random.default_rng(0).normal(size=(2, 2, 8, 3)) + np.array([0, 10])[:, None, None]
RESULTS = build_results(RETURNS, learner=["a", "b"], step_size=[0.1, 0.2])
COMPLETED = np.ones((2, 2, 8), bool)
COMPLETED[1, 1, 3:] = False
PARTIAL = mask_unfinished(RESULTS, COMPLETED)


def add_record(name, values, runs):
    """Add a record that is 1, except that it is `values` in `runs`."""
    record = np.ones_like(RETURNS)
    record[runs] = values
    return RESULTS.assign({name: (RESULTS["episode_return"].dims, record)})


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("value_error", [5, 1e20, 1e44], 1),
        ("value_error", [1e44, 1e44, 1e44], 1),
        ("value_error", [5, 1e3, 1e6], 1),
        ("value_error", [5, 1e200, np.inf], 1),
        ("value_error", [5, 1e20, 1e-3], 0),
        ("value_error", [1e9, 1e9, 1e8], 0),
        ("value_error", [0, 0.1, 0.1], 0),
        ("eval_predicted_value", [0, -1e3, -1e6], 1),
        ("weight_sum", [0, -1e20, -1e44], 1),
        ("visit_count", [0, 1e6, 1e9], 0),
    ],
)
def test_a_run_is_exploded_only_if_it_ends_out_of_scale(name, values, expected):
    table = fh.analysis.summary(add_record(name, values, (0, 1, 0)), "episode_return")
    assert table["exploded"].tolist() == [0, expected, 0, 0]


def test_an_exploded_run_is_counted_in_every_table_and_its_setting_is_not_selected():
    results, metric = add_record("value_error", [5, 1e20, 1e44], (0, 1, 0)), "episode_return"
    settings = {"step_size": 0.2}, {"step_size": 0.1}
    for table in (
        fh.analysis.summary(results.sel(step_size=0.2), metric, statistic="iqm"),
        fh.analysis.paired_difference(results, *settings, metric),
        fh.analysis.estimate_improvement_probability(results, *settings, metric),
    ):
        assert table["exploded"].tolist() == [1, 0]
    table = fh.analysis.compare_algorithms(results, metric, statistic="iqm")
    assert table[["step_size", "candidates"]].values.tolist() == [[0.1, 1], [0.2, 2]]
    ax = fh.analysis.plot_learning_curves(results, metric, Figure().subplots())
    assert get_labels(ax)[1].endswith("(1 exploded)")


def test_there_is_no_best_setting_if_all_exploded():
    results = add_record("value_error", [5, 1e20, 1e44], (0, slice(None), 0))
    table = fh.analysis.compare_algorithms(results, "episode_return")
    assert table.loc["a", ["step_size", "mean", "high"]].isna().all()
    assert table.loc["b", ["mean", "difference"]].isna().tolist() == [False, True]


def test_an_incomplete_setting_has_counts_and_a_partial_mean_but_no_estimate():
    table, expected = fh.analysis.summary(PARTIAL), fh.analysis.summary(RESULTS)
    pd.testing.assert_frame_equal(table[expected.columns][:3], expected[:3])
    row = table.iloc[3]
    assert row[["mean", "low", "high", "final"]].isna().all()
    assert row[["completed", "unfinished", "diverged"]].tolist() == [3, 5, 0]
    assert row["partial_mean"] == pytest.approx(RETURNS[1, 1, :3].mean())
    for compare in (fh.analysis.paired_difference, fh.analysis.estimate_improvement_probability):
        table = compare(PARTIAL, {"learner": "a"}, {"learner": "b"})
        assert table["completed"].tolist() == [8, 3]
        assert table["low"].isna().tolist() == [False, True]


def test_the_best_setting_is_provisional_while_another_is_unfinished():
    table = fh.analysis.compare_algorithms(PARTIAL)
    assert table[["provisional", "completed"]].values.tolist() == [[False, 16], [True, 11]]
    assert table["low"].isna().tolist() == [False, True]
    assert table["difference"].isna().all()
    held_out = fh.analysis.held_out_best(PARTIAL, by="learner")
    assert fh.analysis.summary(held_out)["provisional"].all()
    legend = fh.analysis.plot_learning_curves(held_out, ax=Figure().subplots()).get_legend()
    assert "27 of 32 runs finished" in legend.get_title().get_text()


def test_a_row_that_names_no_setting_has_no_partial_mean():
    completed = np.broadcast_to(np.arange(8) < 2, COMPLETED.shape)
    table = fh.analysis.best_setting(mask_unfinished(RESULTS, completed))
    assert table[["step_size", "partial_mean"]].isna().all(axis=None)


def test_a_sweep_with_no_finished_run_has_tables_and_figures(tmp_path, capsys):
    results = mask_unfinished(RESULTS.assign_coords(step_size=[1e-3, 1]), np.zeros_like(COMPLETED))
    print_summary(results, None)
    assert "0 of 32 runs finished" in capsys.readouterr().out
    assert "comparison.png" in write_figures(results, None, tmp_path)


@pytest.mark.parametrize(
    "plot",
    [fh.analysis.plot_learning_curves, fh.analysis.plot_sensitivity, fh.analysis.plot_comparison],
)
def test_a_partial_figure_counts_the_finished_runs_and_omits_incomplete_bands(plot):
    ax = plot(PARTIAL, ax=Figure().subplots())
    assert "27 of 32 runs finished" in ax.get_legend().get_title().get_text()
    assert "(" not in get_labels(ax)[0]
    assert "(" in get_labels(ax)[-1]
    vertices = [vertex for path in ax.collections[-1].get_paths() for vertex in path.vertices]
    # In the sensitivity figure, the step size 0.1 is complete.
    assert {x for x, y in vertices if np.isfinite(y)} <= {0.1}


@pytest.mark.slow
def test_the_commands_show_an_interrupted_sweep_and_later_replace_its_figures(tmp_path, capsys):
    configs = [{"horizon": 3, "step_size": step_size} for step_size in (0.1, 0.2, 0.3)]
    options = {"seeds": 4, "episodes": 3, "out": tmp_path}
    sweep(make_walk_trial, configs[:2], **options)
    interrupt = mock.patch.object(Scheduler, "execute", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        sweep(make_walk_trial, configs, **options)
    for command in ("summary", "plot"):
        main([command, str(tmp_path), "--score", "0.5"])
        assert "8 of 12 runs finished" in (output := capsys.readouterr().out)
        assert f"pass {tmp_path / 'results.nc'}" in output
    main(["summary", str(tmp_path / "results.nc")])
    assert "finished" not in capsys.readouterr().out
    figures = {file: file.read_bytes() for file in tmp_path.glob("*.png")}

    results = sweep(make_walk_trial, configs, **options)
    main(["plot", str(tmp_path)])
    main(["summary", str(tmp_path), "--score", "final", "--statistic", "iqm"])
    output = capsys.readouterr().out
    assert "finished" not in output
    assert f"{np.median(results['value_error'][0, :, -1]):.5g}" in output  # the IQM of four runs
    assert set(tmp_path.glob("*.png")) == set(figures)
    assert all(file.read_bytes() != content for file, content in figures.items())
