"""Tile coding."""

import jax
import numpy as np
import pytest

import fhjax as fh

KEY = jax.random.key(0)


def count_shared_tiles(values, first, second):
    """Return the number of tiles that are active at both points."""
    learner = fh.fhtd(values, horizon=1, step_size=1.0)
    params = learner.update(learner.init(KEY, first), fh.Transition(first, 0, 1.0, first, True))
    return learner.predict(params, second).item()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("num_tilings", [8, 32])
def test_shared_tiles_decrease_linearly_with_distance(axis, num_tilings):
    values = fh.tile_coding([0, -4], [4, 4], num_tilings=num_tilings, tiles=(4, 8))
    point = np.array([1.01, 0.01])
    others = [point + np.eye(2)[axis] * distance for distance in (0, 0.25, 0.5, 1)]
    fractions = [count_shared_tiles(values, point, other) / num_tilings for other in others]
    assert fractions == [1, 0.75, 0.5, 0]


def test_points_outside_the_box_are_clipped_to_it():
    values = fh.tile_coding([0, 0], [1, 1])
    assert count_shared_tiles(values, np.array([0.0, 1.0]), np.array([-5.0, 9.0])) == 8


def test_large_bounds_raise_only_at_a_precision_that_merges_tiles():
    values, low, high = fh.tile_coding(1e9, 1e9 + 8), np.array([1e9]), np.array([1e9 + 8])
    assert count_shared_tiles(values, low, high) == 0
    with jax.enable_x64(False), pytest.raises(ValueError, match="float32 cannot resolve"):
        count_shared_tiles(values, low, high)


def test_update_cost_is_independent_of_the_number_of_tiles():
    def measure_cost(tiles):
        learner = fh.fhq(fh.tile_coding([0, 0], [1, 1], 3, tiles=tiles), horizon=4, step_size=0.1)
        step = fh.Transition(np.zeros(2), 0, 1.0, np.ones(2), False)
        update = jax.jit(learner.update, donate_argnums=0)
        compiled = update.lower(learner.init(KEY, step.obs), step).compile()
        return compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes

    np.testing.assert_allclose(measure_cost(200), measure_cost(4), rtol=0.2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fh.tile_coding([0, 1], [1, 1]), "each low below its high"),
        (lambda: fh.tile_coding([0], [np.inf]), "must be finite"),
        (lambda: fh.tile_coding([0, 0], [1, np.finfo(np.float32).max]), "axis 1 .* unbounded"),
        (lambda: fh.tile_coding(np.finfo(float).min, np.finfo(float).max), "axis 0 .* unbounded"),
        (lambda: fh.tile_coding(np.iinfo(np.int64).min, 0), "axis 0 .* unbounded"),
        (lambda: fh.tile_coding(1e15, 1e15 + 0.25), "float64 cannot resolve 8 tiles"),
        (lambda: fh.tile_coding([0, 0], [1, 1], tiles=(2, 3, 4)), "each of the 2 axes"),
        (lambda: fh.tile_coding([0] * 12, [1] * 12), "the total number of tiles"),
        (
            lambda: count_shared_tiles(fh.tile_coding(0, 1), np.zeros(2), None),
            r"obs has shape \(2,\)",
        ),
    ],
)
def test_invalid_tilings_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
