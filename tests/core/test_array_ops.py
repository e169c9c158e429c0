"""The formulations for XLA's CPU back end, compared with NumPy."""

import jax
import numpy as np
import pytest

from fhjax._core.array_ops import add_outer, weighted_sum

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("feature_count", "head_count"), [(16, 8), (12, 10), (7, 8), (8, 1), (4, 32)]
)
def test_add_outer_matches_numpy(feature_count, head_count):
    sizes = (feature_count, head_count), (3, feature_count), (3, head_count)
    table, xs, scales = (RNG.normal(size=size) for size in sizes)
    actual = jax.jit(add_outer)(table, list(zip(xs, scales, strict=True)))
    np.testing.assert_allclose(actual, table + xs.T @ scales, atol=1e-14)


@pytest.mark.parametrize("feature_count", [1, 16, 17, 300, 2001])
@pytest.mark.parametrize("row_shape", [(1,), (3, 2), (70,)])
def test_weighted_sum_matches_tensordot(feature_count, row_shape):
    x, rows = RNG.normal(size=feature_count), RNG.normal(size=(feature_count, *row_shape))
    actual = jax.jit(weighted_sum)(x, rows)
    np.testing.assert_allclose(actual, np.tensordot(x, rows, 1), atol=1e-12)
