"""For each primitive, a way to apply it with random shapes and parameters.

A case takes a `Sampler` and returns arrays. Values are small whole numbers, so sums are exact.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import primitives

POOL_SIZE = 4096


class Sampler:
    """Draws shapes when a case is traced, and takes values from the traced `pool`."""

    def __init__(self, seed, pool):
        self.rng, self._pool = np.random.default_rng(seed), pool

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def draw_integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def draw_shape(self, rank=None):
        rank = rank or self.draw_integer(1, 3)
        lengths = {1: (1, 3, 9, 70, 300), 2: (1, 2, 5, 12, 40), 3: (1, 2, 3, 5, 11)}[rank]
        return tuple(self.choose(*lengths) for _ in range(rank))

    def draw_array(self, shape=None, dtype=None):
        shape = self.draw_shape() if shape is None else shape
        start = self.draw_integer(0, POOL_SIZE - math.prod(shape))
        values = self._pool[start : start + math.prod(shape)].reshape(shape)
        return values.astype(dtype or self.choose("float64", "float32", "int32"))

    def draw_indices(self, shape=()):
        """From -4 to 4 times a scale, so some are out of range."""
        scale = self.choose(1, 1, 3, 25)
        return (self.draw_array(shape, "int32") * scale).astype(
            self.choose("int32", "int64", "uint32", "int8")
        )

    def draw_axis(self, x):
        return self.draw_integer(0, x.ndim - 1)

    def draw_axes(self, x):
        return tuple(self.rng.permutation(x.ndim)[: self.draw_integer(1, x.ndim)].tolist())

    def draw_window(self, x):
        return [self.draw_integer(1, length) for length in x.shape]

    def draw_key(self):
        return jax.random.wrap_key_data(self.draw_array((2,), "int32").astype("uint32"))


def apply_reshapes(s):
    x = s.draw_array() + 1
    order = s.rng.permutation(x.ndim).tolist()
    return (
        x.reshape(x.shape[::-1]).T,
        lax.reshape(x, (x.size,), order),
        x.transpose(order).squeeze(),
    )


def apply_broadcasts(s):
    x = s.draw_array(s.draw_shape(2))
    return jnp.broadcast_to(x[:, None] * x[:, None] - 1, (2, len(x), 3, x.shape[1])), jnp.tile(
        x, (2, 3)
    )


def apply_slices(s):
    x = s.draw_array()
    starts, axis = [s.draw_integer(0, n - 1) for n in x.shape], s.draw_axis(x)
    strided = lax.slice(x, starts, x.shape, [s.draw_integer(1, 3) for _ in x.shape])
    parts = jnp.split(x, [s.draw_integer(0, x.shape[axis])], axis)
    return strided, parts, jnp.unstack(x[:3]), lax.rev(x, s.draw_axes(x))


def apply_concatenations(s):
    x = s.draw_array()
    axis = s.draw_axis(x)
    part = lax.slice_in_dim(x, 0, s.draw_integer(0, x.shape[axis]), axis=axis)
    iota = lax.broadcasted_iota(x.dtype, x.shape, axis)
    return (
        lax.concatenate([part + 1, x, part], axis),
        jnp.stack([x, iota], axis),
        jnp.roll(x, 1, axis),
    )


def apply_pad(s):
    x = s.draw_array(s.draw_shape(2))
    config = [(s.draw_integer(-1, 3), s.draw_integer(0, 3), s.draw_integer(0, 2)) for _ in x.shape]
    padding = s.draw_array((), x.dtype)
    return lax.pad(x, padding, config), lax.pad(x[:0], padding, [(1, 1, 1), (0, 0, 0)])


def apply_dynamic_slices(s):
    x = s.draw_array()
    starts = list(s.draw_indices((x.ndim,)))
    options = {"allow_negative_indices": False}
    window = lax.dynamic_slice(x, starts, s.draw_window(x), **options)
    return window, lax.dynamic_update_slice(x, window + 1, starts[::-1], **options)


def draw_index_expression(s, x):
    shape = s.choose((), (3,), (2, 6))
    index = [s.choose(slice(None), s.draw_indices(shape)) for _ in x.shape]
    index[s.draw_axis(x)] = s.draw_indices(shape)
    return tuple(index)


def apply_gather(s):
    x = s.draw_array()
    at = x.at[draw_index_expression(s, x)]
    rows = x.reshape(len(x), -1)
    batched = jax.vmap(lambda row, i: row[i])(rows, s.draw_indices((len(x), 2)))
    window = s.draw_window(rows)
    windows = jax.vmap(lambda i: lax.dynamic_slice(rows, i, window))(s.draw_indices((2, 2)))
    return (
        at.get(mode="clip"),
        at.get(mode="fill"),
        at.get(mode="fill", fill_value=7),
        batched,
        windows,
    )


def apply_scatter(s):
    x, mode = s.draw_array(), s.choose("clip", "drop")
    at = x.at[draw_index_expression(s, x)]
    updates = s.draw_array((), x.dtype) + at.get(mode="clip") % 3
    combined = [getattr(at, name)(updates, mode=mode) for name in ("add", "subtract", "min", "max")]
    rows = x.reshape(len(x), -1)
    batched = jax.vmap(lambda row, i: row.at[i].add(row[0]))(rows, s.draw_indices((len(x), 2)))
    update = rows[: s.draw_integer(1, len(rows))] + 1
    numbers = lax.ScatterDimensionNumbers((0, 1), (), (0,))
    window = lax.scatter(rows, s.draw_indices((1,)), update, numbers, mode=mode)
    return combined, at.multiply(-1, mode=mode), at.set(5, mode=mode), batched, window


def apply_reductions(s):
    x = s.draw_array()
    axes, mask, bits = s.draw_axes(x), x > -4, x.astype("int32")
    logical = [
        f(y, axes) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor) for y in (mask, bits)
    ]
    with_nan = jnp.where(x == 4, jnp.nan, x)
    extremes = x.min(axes), with_nan.max(axes), with_nan.min(axes), mask.max(axes)
    return x.sum(axes), jnp.where(mask, 1, -1).prod(axes), x[:0].sum(0), extremes, logical


def apply_dot(s):
    rows, terms, columns = s.choose(1, 3, 20), s.choose(1, 6, 9, 50, 300), s.choose(1, 2, 6)
    x = s.draw_array((2, terms, columns))
    y, z = s.draw_array((rows, min(terms, 50)), x.dtype), s.draw_array((terms,), x.dtype)
    batched, contracted = jnp.einsum("bti,btj->bij", x, x + 1), jnp.einsum("bti,bti", x, x)
    widened = jnp.dot(z.astype("int8"), z.astype("int8") * 30, preferred_element_type="int32")
    return y @ x[0, :50], x[1].T @ z, y @ z[:50], batched, contracted, jnp.outer(z, z[:3]), widened


def apply_searches(s):
    x = s.draw_array()
    axis, with_nan = s.draw_axis(x), jnp.where(x == 4, jnp.nan, x)
    return [f(y, axis) for f in (jnp.argmax, jnp.argmin) for y in (x, with_nan, x > 0)]


def apply_cumulative(s):
    x = s.draw_array()
    options = s.draw_axis(x), s.choose(False, True)
    signs = jnp.where(x > 0, 1, -1)
    return [f(x, *options) for f in (lax.cumsum, lax.cummax, lax.cummin)], lax.cumprod(
        signs, *options
    )


def apply_random(s):
    key, shape = s.draw_key(), s.choose((), (3,), (2, 9))
    keys = jax.random.split(jax.random.clone(key), s.choose(2, 7))
    constants = jax.ensure_compile_time_eval()(lambda: jax.random.split(jax.random.key(3), 6))()
    derived = [
        keys[s.draw_indices()],
        jnp.take(keys, s.draw_indices((3,))),
        constants[s.draw_indices()],
        jax.vmap(jax.random.fold_in, (0, None))(keys, s.draw_array((), "int32")),
        jax.random.key(s.draw_indices()),
    ]
    bits = [jax.random.bits(key, shape, dtype) for dtype in ("uint8", "uint32", "uint64")]
    legacy = jax.extend.random.threefry_2x32(
        jax.random.key_data(key), jnp.arange(5, dtype="uint32")
    )
    samples = jax.random.randint(key, shape, 0, 10), jax.vmap(jax.random.uniform)(keys)
    return (
        [jax.random.key_data(new_key) for new_key in derived],
        bits,
        legacy,
        samples,
        keys[0] == key,
    )


def apply_control_flow(s):
    x = s.draw_array(s.draw_shape(2))
    options = {"reverse": s.choose(False, True)}
    scanned = lax.scan(lambda total, row: (total + row, total - x[0]), x[-1], x, **options)
    switched = lax.switch(s.draw_array((), "int32"), [jnp.negative, lambda x: x, jnp.flip], x)
    count = s.draw_array((), "int32")
    swapped = lax.fori_loop(0, count, lambda _, pair: (pair[1][::-1], pair[0] + 1), (x, -x))
    return scanned, switched, swapped, lax.scan(lambda c, y: (c, y), 0, x[:0])


def apply_calls(s):
    x = s.draw_array(dtype="float64")
    identity = jax.custom_vjp(lambda x: x + 0)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    calls = (
        jax.checkpoint(jnp.negative),
        jax.nn.relu,
        identity,
        jax.custom_batching.sequential_vmap(abs),
    )
    copies = (
        lax.stop_gradient,
        lax.optimization_barrier,
        jnp.copy,
        jax.device_put,
        lambda x: checkpoint_name(x, "x"),
    )
    gradient = jax.grad(lambda x: lax.scan(lambda c, y: (c + y * y * y, ()), x[0], x)[0].sum())(x)
    (gradient,) = primitives.closed_call_p.bind(gradient, call_jaxpr=jax.make_jaxpr(lax.neg)(x))
    on_platform = lax.platform_dependent(x, tpu=jnp.zeros_like, default=jnp.square)
    empty = lax.empty((3,), x.dtype).at[:].set(1)
    return (
        [f(x) for f in calls + copies],
        gradient,
        on_platform,
        set_xla_metadata(x + 1, a="b"),
        empty,
    )


CASES = [value for name, value in list(globals().items()) if name.startswith("apply_")]
