"""Primitives that overwrite part of an array. They work in place unless its old value is live."""

import math

from jax.lax import GatherScatterMode

from fhjax.execution.compiler import indexing
from fhjax.execution.compiler.builder import MAX_REGISTER_SIZE, Builder, Value
from fhjax.execution.compiler.frame import Frame
from fhjax.execution.compiler.indexing import ZERO, Index, Indices, insert_indices, ravel_index
from fhjax.execution.compiler.ir import Node, UnsupportedError
from fhjax.execution.compiler.scalars import format_operation
from fhjax.execution.compiler.statements import Kind
from fhjax.execution.compiler.stores import store_values
from fhjax.execution.compiler.views import clamp_starts, locate_window

_COMBINERS = {f"scatter-{name}": name for name in ("add", "sub", "mul", "min", "max")}


def _lower_dynamic_update_slice(frame: Frame, node: Node) -> Value:
    builder, (operand, update, *starts) = frame.builder, node.inputs
    if not update.size:
        return frame.get_value(operand)
    corner = clamp_starts(builder, [frame.get_value(v) for v in starts], operand, update)
    if operand.size <= MAX_REGISTER_SIZE:
        return _update_registers(builder, frame.get_value(operand), frame.get_value(update), corner)

    def locate(indices: Indices) -> Index:
        return ravel_index(corner, operand.shape) + ravel_index(indices, operand.shape)

    buffer = frame.claim_buffer(operand, preserved=(), inputs=[update])
    store_values(builder, {buffer: frame.get_value(update)}, locate)
    return builder.wrap_buffer(buffer, operand.shape)


def _update_registers(builder: Builder, operand: Value, update: Value, corner: Indices) -> Value:
    def select(indices: Indices) -> str:
        offsets = [index - start for index, start in zip(indices, corner, strict=True)]
        clamped = list(map(builder.clamp_index, offsets, [n - 1 for n in update.shape]))
        conditions = ["true", *(f"{a} == {b}" for a, b in zip(offsets, clamped, strict=True))]
        elements = builder.get_element(update, clamped), builder.get_element(operand, indices)
        return builder.define(operand.dtype, f"{' && '.join(conditions)} ? {' : '.join(elements)}")

    return Value.derive(operand, select, [operand, update])


def _lower_scatter(frame: Frame, node: Node) -> Value:
    """Windows are applied in order, so duplicate indices give a deterministic result."""
    builder, operand, numbers = frame.builder, node.inputs[0], node.params["dimension_numbers"]
    if node.primitive == "scatter" and node.params["update_jaxpr"] is not None:
        raise UnsupportedError("the primitive scatter with a function (`apply`) is not supported")
    if not node.inputs[2].size:
        return frame.get_value(operand)
    buffer = frame.claim_buffer(operand, preserved=node.inputs[1:])
    start_indices, updates = map(frame.get_value, node.inputs[1:])
    removed = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    window_axes = [axis for axis in range(len(operand.shape)) if axis not in removed]
    window_shape = tuple(updates.shape[axis] for axis in numbers.update_window_dims)
    sizes = dict(zip(window_axes, window_shape, strict=True))
    limits = {a: operand.shape[a] - sizes.get(a, 1) for a in numbers.scatter_dims_to_operand_dims}
    combiner, batch_shape = _COMBINERS.get(node.primitive), start_indices.shape[:-1]
    contents = builder.wrap_buffer(buffer, (operand.size,))

    with builder.open_loop(math.prod(batch_shape), Kind.LOOP, unroll_count=4) as window:
        batch = indexing.unravel_index(window, batch_shape)
        starts, is_in_range = locate_window(builder, start_indices, batch, limits)
        batch_starts = (batch[axis] for axis in numbers.scatter_indices_batching_dims)
        starts.update(zip(numbers.operand_batching_dims, batch_starts, strict=True))

        def locate(indices: Indices) -> Index:
            offsets = dict(zip(window_axes, indices, strict=True))
            target = [offsets.get(a, ZERO) + starts.get(a, ZERO) for a in range(len(operand.shape))]
            return ravel_index(target, operand.shape)

        def combine(indices: Indices) -> str:
            source = insert_indices(batch, numbers.update_window_dims, indices)
            update = builder.get_element(updates, source)
            if combiner is None:
                return update
            old = builder.get_element(contents, [locate(indices)])
            expression = format_operation(combiner, [old, update], operand.dtype)
            return builder.define(operand.dtype, expression)

        is_clipped = node.params["mode"] == GatherScatterMode.CLIP
        with builder.open_block("" if is_clipped else f"if ({is_in_range})", Kind.BRANCH):
            store_values(builder, {buffer: Value(window_shape, operand.dtype, combine)}, locate)
    return builder.wrap_buffer(buffer, operand.shape)


UPDATES = dict.fromkeys(["scatter", *_COMBINERS], _lower_scatter)
UPDATES["dynamic_update_slice"] = _lower_dynamic_update_slice
