"""Primitives that only move elements, as maps from a result's indices to its operand's."""

import bisect
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from jax.lax import GatherScatterMode

from fhjax.execution.compiler.builder import Builder, Value
from fhjax.execution.compiler.indexing import (
    ZERO,
    Index,
    Indices,
    insert_indices,
    ravel_index,
    unravel_index,
)
from fhjax.execution.compiler.ir import ArrayType, Node
from fhjax.execution.compiler.scalars import format_literal

type Lowering = Callable[..., Value | list[Value]]  # of a builder, a node and its operands
type IndexMap = Callable[[Indices], Indices]


def _make_view(builder: Builder, like: ArrayType, source: Value, map_indices: IndexMap) -> Value:
    return Value.derive(like, lambda at: builder.get_element(source, map_indices(at)), [source])


def _reshape(builder: Builder, like: ArrayType, source: Value) -> Value:
    if source.buffer:
        return builder.wrap_buffer(source.buffer, like.shape)

    def map_indices(indices: Indices) -> Indices:
        if [n for n in like.shape if n > 1] != [n for n in source.shape if n > 1]:
            return unravel_index(ravel_index(indices, like.shape), source.shape)
        remaining = (index for index, n in zip(indices, like.shape, strict=True) if n > 1)
        return [next(remaining) if n > 1 else ZERO for n in source.shape]

    return _make_view(builder, like, source, map_indices)


def _transpose(builder: Builder, source: Value, permutation: Sequence[int]) -> Value:
    like = ArrayType(tuple(source.shape[axis] for axis in permutation), source.dtype)
    return _make_view(builder, like, source, lambda at: insert_indices([], permutation, at))


def _lower_reshape(builder: Builder, node: Node, x: Value) -> Value:
    if node.primitive == "reshape" and node.params["dimensions"] is not None:
        x = _transpose(builder, x, node.params["dimensions"])
    return _reshape(builder, node.outputs[0], x)


def _lower_broadcast(builder: Builder, node: Node, x: Value) -> Value:
    output, axes = node.outputs[0], node.params["broadcast_dimensions"]
    if x.size == output.size and list(axes) == sorted(axes):
        return _reshape(builder, output, x)
    return _make_view(builder, output, x, lambda at: [at[axis] for axis in axes])


def _lower_tile(builder: Builder, node: Node, x: Value) -> Value:
    def map_indices(indices: Indices) -> Indices:
        triples = zip(indices, node.params["reps"], x.shape, strict=True)
        return [unravel_index(index, shape)[1] for index, *shape in triples]

    return _make_view(builder, node.outputs[0], x, map_indices)


def _lower_reverse(builder: Builder, node: Node, x: Value) -> Value:
    def map_indices(indices: Indices) -> Indices:
        axes = node.params["dimensions"]
        return [Index(x.shape[a] - 1) - i if a in axes else i for a, i in enumerate(indices)]

    return _make_view(builder, x, x, map_indices)


def _slice(builder: Builder, like: ArrayType, x: Value, starts: Sequence[Index | int]) -> Value:
    return _make_view(builder, like, x, lambda at: list(map(Index.__add__, at, starts)))


def _lower_slice(builder: Builder, node: Node, x: Value) -> Value:
    def map_indices(indices: Indices) -> Indices:
        starts, strides = node.params["start_indices"], node.params["strides"] or [1] * len(indices)
        return [i * k + start for i, k, start in zip(indices, strides, starts, strict=True)]

    return _make_view(builder, node.outputs[0], x, map_indices)


def clamp_starts(
    builder: Builder, starts: Sequence[Value], x: ArrayType, window: ArrayType
) -> Indices:
    """Clamp a window's start indices so that the window lies within `x`, as XLA does."""
    triples = zip(starts, x.shape, window.shape, strict=True)
    return [builder.clamp_index(builder.get_element(start), a - b) for start, a, b in triples]


def _lower_dynamic_slice(builder: Builder, node: Node, x: Value, *starts: Value) -> Value:
    return _slice(builder, node.outputs[0], x, clamp_starts(builder, starts, x, node.outputs[0]))


def _lower_split(builder: Builder, node: Node, x: Value) -> list[Value]:
    starts = itertools.accumulate(node.params["sizes"], initial=0)
    corners = ([s * (a == node.params["axis"]) for a in range(len(x.shape))] for s in starts)
    return [_slice(builder, out, x, at) for out, at in zip(node.outputs, corners, strict=False)]


def _lower_unstack(builder: Builder, node: Node, x: Value) -> list[Value]:
    def take_part(part: int) -> Value:
        like, axes = node.outputs[part], [node.params["axis"]]
        return _make_view(builder, like, x, lambda at: insert_indices(at, axes, [Index(part)]))

    return [take_part(part) for part in range(len(node.outputs))]


def _concatenate(builder: Builder, like: ArrayType, parts: Sequence[Value], axis: int) -> Value:
    """Every part is read, at a clamped index, since a branch would serialise the loads."""
    parts = [part for part in parts if part.size]
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts[:-1])]

    def select(indices: Indices) -> str:
        def get_part(part: int, index: Index) -> str:
            return builder.get_element(parts[part], [*indices[:axis], index, *indices[axis + 1 :]])

        if not (index := indices[axis]).terms:
            part = bisect.bisect_right(starts, index.constant) - 1
            return get_part(part, index - starts[part])
        result = ""
        for part, start in enumerate(starts):
            clamped = builder.clamp_index(index - start, parts[part].shape[axis] - 1)
            element = get_part(part, clamped)
            choice = f"{index} < {start} ? {result} : {element}"
            result = builder.define(like.dtype, choice) if result else element
        return result

    return Value.derive(like, select, parts, len(parts) - 1)


def _lower_stack(builder: Builder, node: Node, *parts: Value) -> Value:
    output, axis = node.outputs[0], node.params["axis"]
    like = ArrayType((*output.shape[:axis], 1, *output.shape[axis + 1 :]), output.dtype)
    return _concatenate(builder, output, [_reshape(builder, like, part) for part in parts], axis)


def _lower_pad(builder: Builder, node: Node, x: Value, padding: Value) -> Value:
    def select(indices: Indices) -> str:
        conditions, source = ["true"], []
        config = node.params["padding_config"]
        for index, length, (low, _, interior) in zip(indices, x.shape, config, strict=True):
            shifted, stride = index - low, interior + 1
            conditions.append(f"{shifted} >= 0 && {shifted} < {length * stride}")
            conditions.append(f"{shifted} % {stride} == 0")
            source.append(builder.clamp_index(f"({shifted} / {stride})", length - 1))
        elements = f"{builder.get_element(x, source)} : {builder.get_element(padding)}"
        return builder.define(x.dtype, f"{' && '.join(conditions)} ? {elements}")

    if not x.size:
        return _make_view(builder, node.outputs[0], padding, lambda _: [])
    return Value.derive(node.outputs[0], select, [x], 1)


def locate_window(
    builder: Builder, indices: Value, batch: Indices, limits: dict[int, int]
) -> tuple[dict[int, Index], str]:
    """Read one start of a gather or scatter, whose `limits` are in the order of the index vector.

    Returns:
        The clamped start on each axis, and the condition that no axis needed clamping.
    """
    starts, conditions = {}, ["true"]
    for component, (axis, limit) in enumerate(limits.items()):
        start = builder.get_element(indices, [*batch, Index(component)])
        starts[axis] = builder.clamp_index(start, limit)
        conditions.append(f"{start} == {starts[axis]}")
    return starts, " && ".join(conditions)


def _lower_gather(builder: Builder, node: Node, x: Value, start_indices: Value) -> Value:
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    removed = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    window_axes = [axis for axis in range(len(x.shape)) if axis not in removed]
    limits = {axis: x.shape[axis] - sizes[axis] for axis in numbers.start_index_map}

    def gather(indices: Indices) -> str:
        batch = [index for axis, index in enumerate(indices) if axis not in numbers.offset_dims]
        starts, is_in_range = locate_window(builder, start_indices, batch, limits)
        offsets = [indices[axis] for axis in numbers.offset_dims]
        offsets += [batch[axis] for axis in numbers.start_indices_batching_dims]
        by_axis = dict(zip([*window_axes, *numbers.operand_batching_dims], offsets, strict=True))
        source = [by_axis.get(axis, ZERO) + starts.get(axis, ZERO) for axis in range(len(x.shape))]
        element = builder.get_element(x, source)
        if node.params["mode"] != GatherScatterMode.FILL_OR_DROP:
            return element
        fill = format_literal(np.asarray(node.params["fill_value"]).astype(x.dtype), x.dtype)
        return builder.define(x.dtype, f"{is_in_range} ? {element} : {fill}")

    return Value.derive(node.outputs[0], gather, [x, start_indices])


def _lower_iota(builder: Builder, node: Node) -> Value:
    output, axis = node.outputs[0], node.params["dimension"]
    return Value.derive(output, lambda at: builder.define(output.dtype, str(at[axis])), [])


VIEWS: dict[str, Lowering] = {
    "broadcast_in_dim": _lower_broadcast,
    "concatenate": lambda b, n, *parts: _concatenate(b, n.outputs[0], parts, n.params["dimension"]),
    "dynamic_slice": _lower_dynamic_slice,
    "gather": _lower_gather,
    "iota": _lower_iota,
    "pad": _lower_pad,
    "reshape": _lower_reshape,
    "rev": _lower_reverse,
    "slice": _lower_slice,
    "split": _lower_split,
    "squeeze": _lower_reshape,
    "stack": _lower_stack,
    "tile": _lower_tile,
    "transpose": lambda builder, node, x: _transpose(builder, x, node.params["permutation"]),
    "unstack": _lower_unstack,
}
