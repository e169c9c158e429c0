import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import fhjax as fh
from fhjax.cli.summary_command import print_summary
from tests.analysis.simulated import get_labels

LABELS = ["_first", r"$\nonsense{$"]
LENGTHS = np.random.default_rng(0).uniform(10, 20, (2, 3, 5, 4))
RESULTS = xr.Dataset(
    {
        "episode_length": (("learner", "step_size", "seed", "episode"), LENGTHS),
        "diverged": (("learner", "step_size", "seed"), np.zeros((2, 3, 5), bool)),
    },
    {"learner": LABELS, "step_size": [0.1, 0.2, 0.4], "episode": [1, 2, 3, 4]},
)


def test_the_summary_is_the_mean_over_runs_with_its_standard_error():
    table = fh.analysis.summary(RESULTS)
    np.testing.assert_allclose(table["mean"], LENGTHS.mean((2, 3)).ravel())
    np.testing.assert_allclose(table["standard_error"], stats.sem(LENGTHS.mean(3), 2).ravel())
    np.testing.assert_allclose(table["final"], LENGTHS[..., -1].mean(2).ravel())


def test_held_out_curves_are_labelled_with_the_selected_step_size():
    chosen = fh.analysis.held_out_best(RESULTS, over="step_size")
    ax = fh.analysis.plot_learning_curves(chosen, ax=Figure().subplots())
    best = LENGTHS[1, :, ::2].mean((1, 2)).argmin()
    np.testing.assert_allclose(ax.lines[1].get_ydata(), LENGTHS[1, best, 1::2].mean(0))
    assert ax.get_legend().get_texts()[1].get_text().endswith(f"size {[0.1, 0.2, 0.4][best]}")


def test_plots_draw_the_means_and_keep_labels_as_text(tmp_path):
    left, right = (figure := Figure()).subplots(1, 2)
    fh.analysis.plot_sensitivity(RESULTS, ax=left)
    fh.analysis.plot_learning_curves(RESULTS, ax=right)
    figure.savefig(tmp_path / "figure.png")
    np.testing.assert_allclose(left.lines[1].get_ydata(), LENGTHS[1].mean((1, 2)))
    np.testing.assert_allclose(right.lines[5].get_ydata(), LENGTHS[1, 2].mean(0))
    assert [t.get_text() for t in left.get_legend().get_texts()] == [f"learner {x}" for x in LABELS]


def test_overlaid_results_keep_distinct_styles_and_all_labels():
    ax = Figure().subplots()
    ax.axhline(15, color="k", label="baseline")
    for variant in range(5):
        fh.analysis.plot_sensitivity(RESULTS.assign_coords(variant=variant), ax=ax)
    assert len({(line.get_color(), line.get_linestyle()) for line in ax.lines}) == 11
    assert len(ax.collections) == 10
    expected = [f"learner {name}, variant {variant}" for variant in range(5) for name in LABELS]
    assert get_labels(ax) == ["baseline", *expected]
    assert ax.get_legend().get_title().get_text() == "5 runs per line"


def test_overlaid_lines_give_their_own_run_counts_and_keep_a_users_label():
    ax, results = Figure().subplots(), RESULTS.isel(learner=0)
    fh.analysis.plot_sensitivity(results, ax=ax).lines[0].set_label("custom")
    for run_count in (2, 3):
        fh.analysis.plot_sensitivity(results.isel(seed=slice(run_count)), ax=ax)
    assert get_labels(ax) == ["custom", "2 runs", "3 runs"]


def test_bands_on_a_log_axis_stay_near_their_lines():
    results = RESULTS.isel(learner=0, step_size=0).copy(deep=True)
    results["episode_length"][0] *= 1000  # so that the t interval includes 0
    ax = fh.analysis.plot_learning_curves(results, ax=Figure().subplots())
    assert ax.get_yscale() == "linear"
    scaled = results.assign(episode_length=results["episode_length"] * 1e4)
    fh.analysis.plot_learning_curves(scaled, ax=ax)
    assert ax.get_yscale() == "log"
    for line, band in zip(ax.lines, ax.collections, strict=True):
        assert band.get_paths()[0].vertices[:, 1].min() > line.get_ydata().min() / 4


@pytest.mark.parametrize(
    "name", ["mean", "low", "std", "standard_error", "final", "runs", "p_value", "on_edge"]
)
def test_an_axis_may_have_the_name_of_a_column(name):
    renamed, settings = RESULTS.rename(step_size=name), [{"learner": x} for x in LABELS]
    for compute in (
        fh.analysis.summary,
        fh.analysis.best_setting,
        lambda results: fh.analysis.best_setting(results, over="learner"),
        lambda results: fh.analysis.paired_difference(results, *settings),
        lambda results: print_summary(results, None),
    ):
        actual, expected = compute(renamed), compute(RESULTS)
        assert actual.columns.is_unique
        np.testing.assert_array_equal(
            actual.select_dtypes("number"), expected.select_dtypes("number")
        )
        np.testing.assert_array_equal(actual["mean"], expected["mean"])
    assert len(fh.analysis.plot_sensitivity(renamed, x=name, ax=Figure().subplots()).lines) == 2
    assert len(fh.analysis.plot_learning_curves(renamed, ax=Figure().subplots()).lines) == 6


def test_vector_records_dict_records_and_several_metrics_get_a_line_each():
    results = RESULTS.isel(learner=0, step_size=0)
    lengths = results["episode_length"]
    results = results.assign(
        q=lengths * xr.DataArray(np.arange(40.0), dims="q_dim_0"), w_min=-lengths, w_max=lengths
    )

    def plot(metric):
        return fh.analysis.plot_learning_curves(results, metric, Figure().subplots())

    ax = plot("q")
    np.testing.assert_allclose(ax.lines[3].get_ydata(), 3 * lengths.mean("seed"))
    assert (len(ax.lines), get_labels(ax)) == (40, [f"q[{i}]" for i in range(0, 40, 4)])
    assert get_labels(plot("w")) == ["w min", "w max"]
    ax = plot(["w_min", "episode_length"])
    assert get_labels(ax) == ["w min", "episode length"]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), -lengths.mean("seed"))
    means = fh.analysis.summary(results, "q")["mean"]
    np.testing.assert_allclose(means, np.arange(40) * lengths.mean().item())
    with pytest.raises(ValueError, match=r"isel\(q_dim_0=0\)"):
        fh.analysis.best_setting(results, "q", maximize=True)


def test_evaluation_records_have_a_direction_unless_they_depend_on_the_horizon():
    lengths = RESULTS["episode_length"]
    results = RESULTS.assign(eval_length=lengths, eval_return=-lengths, eval_horizon_return=lengths)
    expected = fh.analysis.best_setting(results)[["learner", "step_size"]]
    for metric in ("eval_length", "eval_return"):
        assert fh.analysis.best_setting(results, metric)[["learner", "step_size"]].equals(expected)
    with pytest.raises(ValueError, match="set maximize="):
        fh.analysis.best_setting(results, "eval_horizon_return")
