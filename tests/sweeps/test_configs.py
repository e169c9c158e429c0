"""A list of configurations in place of a grid."""

import numpy as np
import pytest
import xarray as xr

import fhjax as fh
from fhjax.sweeps.labels import get_settings, select_labels
from tests.support.helpers import make_walk_trial, sweep

CONFIGS = [
    {"step_size": np.float64(0.25), "horizon": 3, "flag": True, "limit": None, "name": "a"},
    {"step_size": 0.5, "flag": False, "limit": 7, "name": None, "shape": (1, 2)},
    {"step_size": 1, "horizon": 3, "limit": 8},
    {"step_size": 1, "horizon": 3, "limit": 8},
]
OPTIONS = {"seeds": 2, "steps": 40, "keep_params": True}


def make_trial(step_size, horizon=3, **_):
    return make_walk_trial(horizon, step_size)


def test_configurations_have_the_runs_of_a_grid_and_keep_their_settings(tmp_path):
    results = sweep(make_trial, iter(CONFIGS), out=tmp_path, **OPTIONS)
    expected = sweep(make_trial, {"step_size": [0.25, 0.5, 1.0]}, **OPTIONS)
    assert results["value_error"].dims == ("config", "seed", "step")
    np.testing.assert_array_equal(results["value_error"], expected["value_error"][[0, 1, 2, 2]])
    np.testing.assert_array_equal(results["horizon"], [3, np.nan, 3, 3])

    xr.testing.assert_identical(saved := fh.load(tmp_path), results)
    restored = [get_settings(saved.isel(config=i)) for i in range(4)]
    assert restored == [CONFIGS[0], CONFIGS[1] | {"shape": "(1, 2)"}, *CONFIGS[2:]]
    assert [type(restored[0][name]) for name in ("horizon", "flag")] == [int, bool]


def test_configurations_are_selected_by_their_settings():
    results = sweep(make_trial, CONFIGS, **OPTIONS)
    assert select_labels(results, {"horizon": 3})["config"].values.tolist() == [0, 2, 3]
    assert select_labels(results, {"limit": None, "horizon": 3})["config"].values.tolist() == 0
    params = fh.final_params(results, make_trial(**CONFIGS[1]), seed=1, **CONFIGS[1])
    np.testing.assert_array_equal(params.weights.ravel(), results["final_weights"][1, 1])
    with pytest.raises(ValueError, match=r"no limit 9, only \[nan, +7\., +8\.\]"):
        select_labels(results, {"limit": 9})


def test_large_integers_are_saved_exactly(tmp_path):
    configs = [{"step_size": 0.1, "id": x} for x in (2**53 + 1, 2**70)] + [{"step_size": 0.1}]
    sweep(make_trial, configs, out=tmp_path, **OPTIONS)
    assert fh.load(tmp_path)["id"].values.tolist() == [str(2**53 + 1), str(2**70), ""]


def test_a_configuration_that_omits_num_envs_has_episode_statistics():
    configs = [{"step_size": 0.1}, {"step_size": 0.1, "num_envs": 1}]
    means = fh.analysis.summary(sweep(make_trial, configs, **OPTIONS), "episode_length")["mean"]
    assert means[0] == means[1]


def create_closure():
    def schedule(count):
        return 0.1

    return schedule


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ([], "list of configurations is empty"),
        ([0.1, 0.2], "or a list of dicts"),
        ([{"step_size": 0.1}, {"stepsize": 0.1}], "keys of configuration 1.*stepsize"),
        ([{"step_size": 0.1, "config": 1}], "rename the key"),
        ([{"step_size": [0.1, 0.2]}], "'step_size' contains a list, which has no name"),
        ([{"step_size": create_closure()} for _ in range(2)], "two functions called schedule"),
        ([{"step_size": 0.1}, {"horizon": 0}], r"horizon.* \(at horizon=0\)"),
    ],
)
def test_invalid_configurations_are_rejected(configs, message):
    with pytest.raises(ValueError, match=message):
        sweep(make_walk_trial, configs, **OPTIONS)
