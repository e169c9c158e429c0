"""The `repr` of objects that hold arrays."""

import numpy as np
import pytest

import fhjax as fh
from tests.support.helpers import BAIRD, MAZE, make_maze_trial


def test_repr_of_a_log_shows_dtypes_and_shapes():
    log = fh.logs.Log(np.zeros((500, 3)), np.zeros(500))
    assert repr(log) == "Log(obs=float64[500, 3], reward=float64[500])"


@pytest.mark.parametrize("value", [MAZE, BAIRD, make_maze_trial()], ids=["maze", "baird", "trial"])
def test_repr_is_one_line_with_shapes_for_arrays(value):
    assert "probs=float64[" in repr(value)
    assert "\n" not in repr(value)
