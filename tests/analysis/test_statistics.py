"""Statistics of simulated results whose true means are known."""

import numpy as np
import pytest
from scipy import stats

import fhjax as fh
from tests.analysis.simulated import build_results
from tests.support.helpers import assert_mean_is


@pytest.mark.parametrize(("seeds", "confidence"), [(2, 0.95), (5, 0.95), (30, 0.95), (5, 0.8)])
def test_intervals_have_their_nominal_coverage(seeds, confidence):
    scores = np.random.default_rng(0).normal(3, 2, (20_000, seeds))
    table = fh.analysis.summary(build_results(scores, study=range(20_000)), confidence=confidence)
    assert_mean_is((table["low"] < 3) & (table["high"] > 3), confidence)


def test_the_best_settings_score_is_unbiased_where_the_best_mean_is_not():
    true_means = np.linspace(0, 1, 20)
    scores = true_means[:, None] + np.random.default_rng(0).normal(size=(2000, 20, 5))
    results = build_results(scores, study=range(2000), quality=true_means)
    best = fh.analysis.best_setting(results, over="quality")
    assert_mean_is(best["mean"] - best["quality"], 0)
    assert_mean_is((best["low"] < best["quality"]) & (best["high"] > best["quality"]), 0.95)
    selection_bias = scores.mean(-1).max(-1) - true_means[scores.mean(-1).argmax(-1)]
    assert selection_bias.mean() > 0.5
    assert best["quality"].mean() > 0.7  # a random selection would give 0.5


def test_on_edge_names_an_axis_whose_best_value_is_extreme():
    scores = np.array([[0, 1, 0], [0, 1, 2]], float)[..., None].repeat(4, -1)
    results = build_results(scores, learner=["peaked", "rising"], step_size=[0.1, 0.2, 0.4])
    best = fh.analysis.best_setting(results, over="step_size")
    assert best[["step_size", "on_edge"]].values.tolist() == [[0.2, ""], [0.4, "step_size"]]


def test_a_setting_with_a_diverged_run_is_not_chosen_or_averaged():
    results = build_results(np.array([[1.0] * 4, [9.0] * 4]), step_size=[0.1, 0.2])
    results["diverged"][1, 0] = True
    assert fh.analysis.best_setting(results)["step_size"].item() == 0.1
    difference = fh.analysis.paired_difference(results, {"step_size": 0.2}, {"step_size": 0.1})
    assert difference["diverged"].item() == 1
    assert np.isnan(difference["mean"].item())


def test_a_paired_difference_is_scipys_paired_test():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(2, 3, 6)) + 10 * rng.normal(size=6)
    results = build_results(scores, learner=["a", "b"], horizon=[1, 2, 3])
    table = fh.analysis.paired_difference(results, {"learner": "a"}, {"learner": "b"})
    test = stats.ttest_rel(scores[0], scores[1], axis=-1)
    np.testing.assert_allclose(table["p_value"], test.pvalue)
    np.testing.assert_allclose(table[["low", "high"]].T, test.confidence_interval())


@pytest.mark.parametrize("seeds", [3, 4, 5, 10, 30])
@pytest.mark.parametrize("distribution", [stats.norm(3), stats.t(3, 3)], ids=["normal", "t"])
def test_the_interquartile_mean_has_its_nominal_coverage(seeds, distribution):
    scores = distribution.rvs((4000, seeds), random_state=0)
    table = fh.analysis.summary(build_results(scores, study=range(4000)), statistic="iqm")
    np.testing.assert_allclose(table["iqm"], stats.trim_mean(scores, 0.25, axis=1))
    assert_mean_is((table["low"] < 3) & (table["high"] > 3), 0.95)


def test_the_interquartile_mean_drops_no_diverged_run_and_has_an_interval_despite_ties():
    results = build_results(np.array([[0.0, 1, 1, 1, 1, 1, 1, 2]] * 2), step_size=[0.1, 0.2])
    results["diverged"][1, 0] = True
    tied, diverged = fh.analysis.summary(results, statistic="iqm").itertuples()
    assert tied.low < tied.iqm == 1 < tied.high
    assert np.isnan(diverged.iqm)


def estimate_probability(first, second, **options):
    results = build_results(np.stack([first, second]), learner=[0, 1], study=range(len(first)))
    settings = {"learner": 0}, {"learner": 1}
    return fh.analysis.estimate_improvement_probability(results, *settings, **options)


@pytest.mark.parametrize("seeds", [2, 5, 30, 200])
@pytest.mark.parametrize(("correlation", "expected"), [(0, 0.5), (0.9, 0.7), (-0.5, 0.95)])
def test_the_improvement_probability_is_unbiased_and_covered(seeds, correlation, expected):
    covariance = [[1, correlation], [correlation, 1]]
    means = [stats.norm.ppf(expected) * 2**0.5, 0]
    scores = np.random.default_rng(0).multivariate_normal(means, covariance, (2000, seeds))
    table = estimate_probability(scores[..., 0], scores[..., 1])
    assert_mean_is(table["probability"], expected)
    is_covered = (table["low"] <= expected) & (table["high"] >= expected)
    assert is_covered.mean() > 0.95 - 3 * (0.95 * 0.05 / 2000) ** 0.5
    if seeds == 200:  # the interval is conservative only with few seeds
        assert_mean_is(is_covered, 0.95)


def test_the_improvement_probability_compares_different_seeds_and_splits_ties():
    first, second = np.random.default_rng(0).integers(4, size=(2, 1, 9)).astype(float)
    wins = (np.sign(first.T - second) + 1) / 2
    expected = wins[~np.eye(9, dtype=bool)].mean()
    assert estimate_probability(first, second)["probability"].item() == pytest.approx(expected)
    minimised = estimate_probability(first, second, maximize=False)
    assert minimised["probability"].item() == pytest.approx(1 - expected)


@pytest.mark.parametrize(
    ("score", "expected"), [("mean", 5.5), ("final", 10), (0.3, 9), (0.25, 9), (0.01, 10), (1, 5.5)]
)
def test_a_score_covers_the_last_fraction_of_the_run(score, expected):
    results = build_results(np.tile(np.arange(1.0, 11), (2, 1)))
    assert fh.analysis.summary(results, score=score)["mean"].item() == pytest.approx(expected)


def test_the_score_and_the_statistic_decide_the_best_setting():
    scores = np.ones((3, 8, 2)) * np.array([[5, 5], [0, 8], [6, 6]])[:, None]
    scores[2, 0] = -100
    results = build_results(scores, learner=["fast", "slow", "unreliable"])
    for options, expected in (
        ({}, "fast"),
        ({"score": "final"}, "slow"),
        ({"statistic": "iqm"}, "unreliable"),
    ):
        assert fh.analysis.best_setting(results, **options)["learner"].item() == expected


@pytest.mark.parametrize(
    "options", [{"score": 0}, {"score": 10}, {"score": "last"}, {"statistic": "median"}]
)
def test_an_invalid_score_or_statistic_is_an_error(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        fh.analysis.summary(build_results(np.ones(2)), **options)
