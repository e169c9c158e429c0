"""Statistics of runs whose budget is in steps, on records built from known episodes."""

import json

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import fhjax as fh
from fhjax.analysis import scores
from tests.analysis.simulated import mask_unfinished
from tests.support.helpers import MAZE, assert_mean_is, make_maze_trial, sweep

ENDLESS_LENGTH = 10**9


def build_results(lengths, step_count, record_every, get_return=np.negative):
    """`lengths` is [seeds, episodes] or [seeds, environments, episodes]."""
    lengths = np.asarray(lengths, float)
    lengths = lengths.reshape(len(lengths), -1, lengths.shape[-1])
    num_envs = lengths.shape[1]
    steps = np.minimum(np.arange(record_every, step_count + record_every, record_every), step_count)
    has_ended = num_envs * lengths.cumsum(-1)[..., None] <= steps
    counts = has_ended.sum((1, 2)).astype(float)

    def average(values):
        totals = (values[..., None] * has_ended).sum((1, 2))
        with np.errstate(invalid="ignore"):
            return ("seed", "step"), np.diff(totals, prepend=0) / np.diff(counts, prepend=0)

    variables = {
        "episode_length": average(lengths),
        "episode_return": average(get_return(lengths)),
        "episodes": (("seed", "step"), counts),
        "diverged": ("seed", np.zeros(len(lengths), bool)),
    }
    settings = json.dumps({"record_every": record_every, "num_envs": num_envs})
    return xr.Dataset(variables, {"step": steps}, {"settings": settings})


def get_mean(results, metric="episode_length"):
    return fh.analysis.summary(results, metric)["mean"].item()


def test_every_run_contributes_to_every_point():
    results = build_results([[5, 20, 20, 20], [35, 10, 10, 10]], 50, 10)
    ax = fh.analysis.plot_learning_curves(results, ax=Figure().subplots())
    expected = np.mean([[5, 5, 20, 20, 20], [35, 35, 35, 35, 10]], 0)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), expected)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["2 runs"]


def test_the_curve_of_identically_distributed_lengths_is_their_mean():
    lengths = np.random.default_rng(0).geometric(0.01, (1000, 60))
    curves = scores.compute_curves(build_results(lengths, 3000, 10), "episode_length")
    assert_mean_is(curves[:, [0, 5, 10, 20, 100, -1]], 100)


@pytest.mark.parametrize("record_every", [7, 100, 1000])
def test_an_unfinished_episode_counts_once_it_exceeds_the_mean(record_every):
    assert get_mean(
        build_results([[10] * 4 + [ENDLESS_LENGTH]], 1000, record_every)
    ) == pytest.approx(200)
    assert get_mean(build_results([[300] * 4], 1000, record_every)) == pytest.approx(300)


def test_a_setting_that_stops_ending_episodes_is_not_the_best():
    nonterminating, constant = ([lengths] * 4 for lengths in ([10, 10, ENDLESS_LENGTH], [400] * 3))
    results = xr.concat(
        [build_results(x, 1500, 100) for x in (nonterminating, constant)], "setting_index"
    )
    for metric, sign in (("episode_length", 1), ("episode_return", -1)):
        table = fh.analysis.summary(results, metric)
        np.testing.assert_allclose(table[["mean", "final"]].iloc[0], 500 * sign)
    best = fh.analysis.best_setting(results.assign_coords(setting_index=[0, 1]))
    assert best["setting_index"].item() == 1


def test_a_run_that_ends_no_episode_is_counted():
    results = build_results([[40, 60, 10], [ENDLESS_LENGTH] * 3], 100, 10)
    for metric, expected in (("episode_length", 75), ("episode_return", -75)):
        row = fh.analysis.summary(results, metric).iloc[0]
        assert row[["mean", "runs", "censored"]].tolist() == [expected, 2, 1]
    ax = fh.analysis.plot_learning_curves(results, ax=Figure().subplots())
    assert ax.get_legend().get_texts()[0].get_text() == "2 runs (1 ended no episode)"


def test_an_unknown_return_is_neither_extrapolated_nor_dropped():
    results = build_results([[10, 20, ENDLESS_LENGTH], [ENDLESS_LENGTH] * 3], 100, 10, np.ones_like)
    assert get_mean(results.isel(seed=[0]), "episode_return") == 1
    row = fh.analysis.summary(results, "episode_return").iloc[0]
    assert np.isnan(row["mean"])
    assert row["runs"] == 1


@pytest.mark.parametrize("selection", [slice(5, None), slice(5, 8), slice(5, None, 2), [-1]])
def test_a_selection_excludes_the_earlier_episodes(selection):
    results = build_results([[5] * 100 + [25] * 30], 1000, 100)
    assert get_mean(results.isel(step=selection)) == pytest.approx(25)


def test_a_selection_counts_the_unfinished_steps_within_it():
    results = build_results([[10] * 60 + [ENDLESS_LENGTH]], 1000, 100)
    assert get_mean(results.sel(step=slice(501, None))) == pytest.approx(500 / 11)
    assert get_mean(results.sel(step=slice(701, None))) == pytest.approx(300)


def test_parallel_episodes_of_equal_length_give_that_length():
    results = build_results(np.full((1, 8, 5), 100), 8 * 290, 80)
    assert get_mean(results) == pytest.approx(100)
    np.testing.assert_allclose(scores.compute_curves(results, "episode_length"), 100)


def test_parallel_episodes_that_end_first_do_not_bias_the_mean():
    results = build_results(np.random.default_rng(0).geometric(0.01, (100, 16, 20)), 4800, 48)
    assert_mean_is(scores.compute_scores(results, "episode_length"), 100)
    assert_mean_is(scores.compute_curves(results, "episode_length")[:, 0], 100)


@pytest.mark.slow
def test_a_sweeps_first_point_is_the_length_of_its_first_episodes():
    def build_trial():
        learner = fh.fhtd(fh.tabular(34), horizon=1, step_size=0.1)
        return fh.Trial(MAZE, learner, fh.uniform_policy())

    by_steps = sweep(build_trial, seeds=20, steps=10_000, record_every=1)
    by_episodes = sweep(build_trial, seeds=20, episodes=1)
    first_points = scores.compute_curves(by_steps, "episode_length")[:, 0]
    np.testing.assert_allclose(first_points, by_episodes["episode_length"][:, 0])


def test_a_sweeps_mean_is_independent_of_the_record_period():
    frequent, single = (
        sweep(make_maze_trial, seeds=3, steps=5000, record_every=n) for n in (30, 5000)
    )
    assert get_mean(frequent) == pytest.approx(get_mean(single))


def test_a_last_fraction_counts_only_its_own_episodes():
    results = build_results([[5] * 100 + [25] * 30], 1000, 100)
    assert fh.analysis.summary(results, score=0.5)["mean"].item() == pytest.approx(25)


def test_an_unfinished_run_is_not_a_run_that_ended_no_episode():
    results = mask_unfinished(build_results([[20] * 5, [50] * 5], 100, 10), [True, False])
    row = fh.analysis.summary(results).iloc[0]
    assert row[["partial_mean", "runs", "censored", "unfinished"]].tolist() == [20, 1, 0, 1]
    ax = fh.analysis.plot_learning_curves(results, ax=Figure().subplots())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 20)


def test_a_paired_difference_uses_each_settings_number_of_environments():
    lengths = [[20] * 3 + [ENDLESS_LENGTH]] * 4
    parts = [build_results([lengths[:count]] * 2, 400, 100) for count in (1, 4)]
    results = xr.concat(parts, "num_envs", data_vars="all").assign_coords(num_envs=[1, 4])
    means = fh.analysis.summary(results)["mean"]
    difference = fh.analysis.paired_difference(results, {"num_envs": 4}, {"num_envs": 1})
    assert difference["mean"].item() == pytest.approx(means[4] - means[1])
