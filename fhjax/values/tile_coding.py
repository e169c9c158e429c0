"""Tile coding (Sutton and Barto, 2018, section 9.5.4), as sparse linear features."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float

from fhjax._core.barriers import cpu_barrier
from fhjax._core.pytree import pytree_dataclass
from fhjax._core.validation import is_traced, validate_array, validate_int
from fhjax.values.base import validate_sizes
from fhjax.values.feature_vectors import Sparse
from fhjax.values.linear import Linear

_MAX_BOUND = 2.0**53  # from here on, float64 rounds `obs - low` to more than one unit


@pytree_dataclass
class Tilings:
    low: Float[np.ndarray, " D"]
    high: Float[np.ndarray, " D"]
    num_tilings: int = jax.tree.static()
    tiles: tuple[int, ...] = jax.tree.static()
    num_states = None

    @property
    def tiling_size(self) -> int:
        """A shifted tiling needs one more tile on each axis to cover the range."""
        return math.prod(count + 1 for count in self.tiles)

    def check_resolution(self, dtype: DTypeLike) -> None:
        """Raise if tiles are narrower than the spacing of `dtype`. Traced bounds are skipped."""
        if is_traced(self):
            return
        low, high = np.asarray(self.low), np.asarray(self.high)
        spacing = np.spacing(np.maximum(abs(low), abs(high)).astype(dtype))
        for axis in np.flatnonzero((high - low) / self.tiles < spacing):
            raise ValueError(
                f"axis {axis} has low={low[axis]} and high={high[axis]}, between which "
                f"{np.dtype(dtype)} cannot resolve {self.tiles[axis]} tiles: subtract an offset "
                "from the observations and the bounds"
            )

    def __call__(self, obs: Float[ArrayLike, " D"]) -> Sparse:
        point: Array = jnp.atleast_1d(jnp.asarray(obs, float))
        if point.shape != self.low.shape:
            raise ValueError(f"obs has shape {point.shape}, and low and high have {self.low.shape}")
        self.check_resolution(point.dtype)
        tilings = np.arange(self.num_tilings, dtype=np.int32)
        # In units of the smallest shift, so that the rest is integer arithmetic.
        ticks = self.num_tilings * np.array(self.tiles, np.int32)
        scaled = jnp.clip((point - self.low) / (self.high - self.low), 0, 1) * ticks
        indices = tilings
        for axis, tick in enumerate(cpu_barrier(scaled.astype(jnp.uint32))):
            shifts = (2 * axis + 1) * tilings % self.num_tilings  # odd steps avoid the diagonal
            tile = (tick + shifts.astype(np.uint32)) // self.num_tilings
            indices = indices * (self.tiles[axis] + 1) + tile.astype(jnp.int32)
        return Sparse(None, indices)


def tile_coding(
    low: ArrayLike,
    high: ArrayLike,
    num_actions: int | None = None,
    *,
    num_tilings: int = 8,
    tiles: int | tuple[int, ...] = 8,
    initial: ArrayLike = 0.0,
    num_signals: int | None = None,
) -> Linear:
    """Create linear values over tile-coded features (Sutton and Barto, 2018, section 9.5.4).

        v_k(s, a) = the sum over tilings of w_k[the tile that contains s, a]

    Features are 0 or 1, so divide a table's step size by `num_tilings`. A step's cost does not
    depend on `tiles`.

    Args:
        low: The lower bound of each axis. Observations are clipped to the bounds.
        high: The upper bound of each axis.
        num_actions: A, or None for state values.
        num_tilings: The number of shifted grids.
        tiles: The tiles across each axis: one count, or one for each axis.
        initial: The initial weight of each tile.
        num_signals: C, to predict that many signals in place of one reward.

    Returns:
        The values, to pass to a learner.
    """
    lows = np.atleast_1d(validate_array("low", low))
    highs = np.atleast_1d(validate_array("high", high))
    if lows.ndim != 1 or lows.shape != highs.shape or (lows >= highs).any():
        raise ValueError("low and high must list one bound per axis, with each low below its high")
    for axis in np.flatnonzero(np.maximum(abs(lows), abs(highs)) >= _MAX_BOUND):
        raise ValueError(
            f"axis {axis} has low={lows[axis]:g} and high={highs[axis]:g}, which is unbounded in "
            "effect, so observations would share one tile: pass the range that they take, or "
            f"rescale them to magnitudes below {_MAX_BOUND:.0e}"
        )
    counts = (tiles,) * len(lows) if np.ndim(tiles) == 0 else tuple(np.ravel(tiles))
    if len(counts) != len(lows):
        raise ValueError(f"tiles must be one count, or one for each of the {len(lows)} axes")
    tilings = Tilings(
        lows,
        highs,
        validate_int("num_tilings", num_tilings),
        tuple(validate_int("tiles", count) for count in counts),
    )
    tilings.check_resolution(np.float64)
    size = validate_int("the total number of tiles", tilings.num_tilings * tilings.tiling_size)
    initial = validate_array("initial", initial)
    return Linear(tilings, initial, size, *validate_sizes(num_actions, num_signals))
