"""A path of the wrong kind raises an error that states the expected kind."""

import numpy as np
import pytest
import xarray as xr

import fhjax as fh
from tests.support.helpers import make_maze_trial


def test_save_params_raises_for_a_directory(tmp_path):
    with pytest.raises(IsADirectoryError, match="name a file"):
        fh.save_params(fh.Params(np.zeros(3), 0), tmp_path, overwrite=True)


def test_load_params_raises_for_the_results_of_a_sweep(tmp_path):
    results = xr.Dataset(
        {"diverged": ("seed", np.zeros(2, bool)), "final_weights": ("seed", np.ones(2))},
        {"seed": [0, 1]},
        {"format_version": 1},
    )
    results.to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match="many runs: use final_params"):
        fh.load_params(tmp_path, make_maze_trial())


def test_load_suggests_a_subdirectory_that_holds_results(tmp_path):
    (tmp_path / "maze").mkdir()
    (tmp_path / "maze" / "results.nc").touch()
    with pytest.raises(FileNotFoundError, match=r"such as .*maze$"):
        fh.load(tmp_path)
