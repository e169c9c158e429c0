"""Lists of configurations, and the comparison of algorithms at their best settings."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import fhjax as fh
from tests.analysis.simulated import build_config_results, build_results, get_labels
from tests.support.helpers import assert_mean_is

RNG = np.random.default_rng(0)
CONFIGS = [
    {"algorithm": "fhq", "step_size": step_size, "horizon": int(RNG.choice([4, 8, 16]))}
    if index % 2
    else {"algorithm": "$q_learning{$", "step_size": step_size, "discount": RNG.uniform()}
    for index, step_size in enumerate(RNG.uniform(size=40).tolist())
]
RETURNS = RNG.normal(size=(40, 10, 3))
RESULTS = build_config_results(RETURNS, CONFIGS)
SCORES = RETURNS.mean(-1)
BEST = [start + 2 * SCORES[start::2, ::2].mean(1).argmax() for start in (0, 1)]
HELD_OUT = SCORES[BEST, 1::2]


def test_the_summary_has_each_configurations_settings_with_their_types():
    table = fh.analysis.summary(RESULTS.isel(config=slice(1, None)))
    assert table.loc[1, "horizon"] == CONFIGS[1]["horizon"]
    assert table["horizon"].dtype == "Int64"
    assert pd.isna(table.loc[2, "horizon"])
    np.testing.assert_allclose(table["mean"], SCORES[1:].mean(1))


def test_each_algorithm_is_selected_on_some_seeds_and_compared_on_the_others():
    table = fh.analysis.compare_algorithms(RESULTS)
    assert table["config"].tolist() == BEST
    assert table.loc["fhq", "horizon"] == CONFIGS[BEST[1]]["horizon"]
    np.testing.assert_allclose(table["mean"], HELD_OUT.mean(1))
    test = stats.ttest_rel(HELD_OUT[1], HELD_OUT[0])
    row = table.loc["fhq", ["difference_low", "difference_high", "p_value"]]
    np.testing.assert_allclose(row.astype(float), [*test.confidence_interval(), test.pvalue])
    swapped = fh.analysis.compare_algorithms(RESULTS, baseline="fhq")
    assert swapped["probability"].iloc[0] == pytest.approx(1 - table["probability"].iloc[1])
    assert np.isnan(swapped.loc["fhq", "difference"])


def test_a_grid_and_the_list_of_its_points_give_the_same_tables():
    axes = {"learner": ["b", "a"], "horizon": [8, 4], "step_size": [0.1, 0.2, 0.4]}
    grid = build_results(RETURNS[:12].reshape(2, 2, 3, 10, 3), **axes)
    points = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame().to_dict("records")
    listed = build_config_results(RETURNS[:12], points)
    for compute in (
        fh.analysis.compare_algorithms,
        fh.analysis.best_setting,
        lambda results: fh.analysis.best_setting(results, over="step_size"),
        lambda results: fh.analysis.paired_difference(results, {"horizon": 4}, {"horizon": 8}),
    ):
        expected = compute(grid).reset_index().drop(columns="setting", errors="ignore")
        actual = compute(listed).reset_index()[expected.columns]
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


def test_the_difference_between_tuned_algorithms_has_its_nominal_coverage():
    # All true means are 0, and the first algorithm has ten times as many settings to choose from.
    configs = [{"algorithm": "many", "index": i} for i in range(20)]
    configs += [{"algorithm": "few", "index": i} for i in range(2)]
    scores = np.random.default_rng(0).normal(size=(1000, 22, 6))
    results = build_results(scores, study=range(1000), config=range(22))
    results = results.assign_coords(build_config_results(scores[0], configs).coords)
    best = fh.analysis.held_out_best(results, by=["study", "algorithm"])
    table = fh.analysis.paired_difference(best, {"algorithm": "many"}, {"algorithm": "few"})
    assert_mean_is(table["mean"], 0)
    assert_mean_is((table["low"] < 0) & (table["high"] > 0), 0.95)


def test_algorithms_with_one_setting_each_are_scored_on_all_seeds():
    table = fh.analysis.compare_algorithms(RESULTS.isel(config=[0, 1]))
    np.testing.assert_allclose(table["mean"], SCORES[:2].mean(1))


def test_the_comparison_figure_shows_the_tables_runs_and_estimates(tmp_path):
    ax = fh.analysis.plot_comparison(RESULTS, ax=Figure().subplots())
    ax.figure.savefig(tmp_path / "figure.png", dpi=20)  # a label parsed as mathtext would raise
    config = CONFIGS[BEST[1]]
    expected = f"algorithm fhq, step size {config['step_size']:.3g}, horizon {config['horizon']}"
    assert set(get_labels(ax)[1].split(", ")) == set(expected.split(", "))
    np.testing.assert_allclose(ax.lines[1].get_ydata(), RETURNS[BEST[1], 1::2].mean(0))
    intervals = [bars.get_segments()[0][:, 1] for bars in ax.figure.axes[1].collections]
    np.testing.assert_allclose(intervals, fh.analysis.compare_algorithms(RESULTS)[["low", "high"]])


def test_many_configurations_get_one_legend_entry_per_algorithm():
    ax = fh.analysis.plot_learning_curves(RESULTS, ax=Figure().subplots())
    assert get_labels(ax)[1:] == ["algorithm fhq (median of 20 configurations)"]
    np.testing.assert_allclose(ax.lines[1].get_ydata(), np.median(RETURNS[1::2].mean(1), 0))
    ax = fh.analysis.plot_sensitivity(RESULTS, x="horizon", ax=Figure().subplots())
    (points,) = ax.lines
    assert points.get_xdata().tolist() == [config["horizon"] for config in CONFIGS[1::2]]
    np.testing.assert_allclose(points.get_ydata(), SCORES[1::2].mean(1))


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda x: fh.analysis.compare_algorithms(x.drop_vars("algorithm")), "set by="),
        (lambda x: fh.analysis.compare_algorithms(x, baseline="sarsa"), "no algorithm 'sarsa'"),
        (lambda x: fh.analysis.best_setting(x, by="method"), "not a setting"),
        (lambda x: fh.analysis.best_setting(x, over="horizon", by="algorithm"), "not both"),
        (lambda x: fh.analysis.paired_difference(x, {"horizon": 4}, {"horizon": 8}), "pair up"),
    ],
)
def test_an_ambiguous_or_unknown_setting_is_an_error(compute, message):
    with pytest.raises(ValueError, match=message):
        compute(RESULTS)


def test_lists_of_different_values_are_not_paired():
    results = build_results(RETURNS[:3], step_size=[0.1, 0.2, 0.4])
    with pytest.raises(ValueError, match="different values of 'step_size'"):
        fh.analysis.paired_difference(results, {"step_size": [0.1, 0.2]}, {"step_size": [0.2, 0.4]})


def test_a_result_masked_with_where_is_rejected_with_the_selection_to_use():
    is_fhq = RESULTS["algorithm"] == "fhq"
    with pytest.raises(ValueError, match=r"results\.isel\(config="):
        fh.analysis.summary(RESULTS.where(is_fhq, drop=True))
    assert len(fh.analysis.summary(RESULTS.isel(config=is_fhq))) == 20
