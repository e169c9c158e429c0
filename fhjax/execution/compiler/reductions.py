"""Reductions and dots. Every result sums its terms in the same order, so ties stay exact."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from fhjax.execution.compiler.builder import MAX_REGISTER_SIZE, WARP_SIZE, Builder, Value
from fhjax.execution.compiler.indexing import LANE, Index, Indices, insert_indices, unravel_index
from fhjax.execution.compiler.ir import Node, Variable
from fhjax.execution.compiler.scalars import C_TYPES, format_literal, format_operation
from fhjax.execution.compiler.statements import Kind, iterate_accesses

_COMBINERS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}
_COMBINERS |= {"reduce_and": "and", "reduce_or": "or", "reduce_xor": "xor"}
_MAX_UNROLLED_COUNT = 8  # a reduction of no more terms is fused like an elementwise primitive
_MIN_ADJACENT_THREADS = 16  # that read one contiguous row together


@dataclasses.dataclass
class _Reduction:
    """`get_factors(indices, term)` gives a term, or the two factors whose product it is."""

    builder: Builder
    result: Variable
    combiner: str
    term_count: int
    get_factors: Callable[[Indices, Index], Sequence[str]]
    operands: Sequence[Value]

    def lower(self) -> Value:
        builder, result = self.builder, self.result
        if self.term_count <= _MAX_UNROLLED_COUNT:
            value = Value.derive(result, self._emit_unrolled, self.operands, 1)
            return dataclasses.replace(value, cost=value.cost * self.term_count)
        thread_count = min(builder.group_size, WARP_SIZE)
        needs_one_warp = builder.group_size <= WARP_SIZE or self.term_count <= 8 * WARP_SIZE
        if result.size <= MAX_REGISTER_SIZE and needs_one_warp:  # each warp reduces every term
            first_term = unravel_index(LANE, [builder.group_size // thread_count, thread_count])[1]
            indices = ([*map(Index, at)] for at in np.ndindex(result.shape))
            totals = [self._emit_total(i, first_term, thread_count, thread_count) for i in indices]
            return builder.wrap_scalars(result, totals)
        spare_count = max(builder.group_size // result.size, 1)
        spare_count = 2 ** min(spare_count, self.term_count // 2).bit_length() // 2
        if result.size > MAX_REGISTER_SIZE and not self._has_contiguous_terms():
            return self._lower_in_parts(spare_count, 1)
        row_threads = min(_MIN_ADJACENT_THREADS, 2 ** self.term_count.bit_length() // 4)
        thread_count = min(max(spare_count, row_threads), thread_count)
        return self._lower_in_parts(max(spare_count // thread_count, 1), thread_count)

    def _lower_in_parts(self, part_count: int, thread_count: int) -> Value:
        """Reduce each of `part_count` subsets of the terms with `thread_count` adjacent threads."""
        builder, result = self.builder, self.result
        parts = Variable((part_count, *result.shape), result.dtype)
        buffer, parts_per_trip = builder.allocate_buffer(parts), builder.group_size // thread_count
        subgroup, rank = unravel_index(LANE, [parts_per_trip, thread_count])
        trip_count = -(-parts.size // parts_per_trip)
        unroll_count = 4 if thread_count > 1 else 1  # so that the latencies of shuffles overlap
        with builder.open_loop(trip_count, Kind.PARALLEL, unroll_count, parts.size) as trip:
            offset = subgroup + trip * parts_per_trip
            # Threads past the end repeat the last element, as all must take part in the shuffles.
            is_exact = parts.size % parts_per_trip == 0
            clamped = offset if is_exact else builder.clamp_index(offset, parts.size - 1)
            part, *indices = unravel_index(clamped, parts.shape)
            first_term = part * thread_count + rank
            total = self._emit_total(indices, first_term, part_count * thread_count, thread_count)
            header = f"if ({rank} == 0 && {offset} < {parts.size})"
            with builder.open_block(header, Kind.PARALLEL):
                builder.emit_store(buffer, offset, total)
        totals = builder.wrap_buffer(buffer, parts.shape if part_count > 1 else result.shape)
        if part_count == 1:
            return totals
        return _reduce_axes(builder, result, self.combiner, totals, [0])

    def _emit_unrolled(self, indices: Indices) -> str:
        total = self._format_identity()
        for term in range(self.term_count):
            factors = self.get_factors(indices, Index(term))
            total = self.builder.define(self.result.dtype, self._format_step(total, factors))
        return total

    def _emit_total(self, indices: Indices, first: Index, stride: int, thread_count: int) -> str:
        """Accumulate every `stride`-th term, and combine the totals of adjacent threads."""
        builder, dtype, total = self.builder, self.result.dtype, self.builder.make_name("total")
        builder.emit(f"{C_TYPES[dtype.name]} {total} = {self._format_identity()};")
        trip_count = -(-self.term_count // stride)
        with builder.open_loop(trip_count, Kind.PARALLEL, 8, trip_count * thread_count) as trip:
            term = first + trip * stride
            with builder.open_guard(term, self.term_count, self.term_count % stride > 0):
                step = self._format_step(total, self.get_factors(indices, term))
                builder.emit(f"{total} = {step};")
        for level in range(thread_count.bit_length() - 1):
            other = builder.copy_scalar(dtype, f"SHUFFLE({total}, {2**level})")
            builder.emit(f"{total} = {self._format_step(total, [other])};")
        return builder.copy_scalar(dtype, total)

    def _format_step(self, total: str, factors: Sequence[str]) -> str:
        dtype = self.result.dtype
        if len(factors) == 1:
            return format_operation(self.combiner, [total, *factors], dtype)
        a, b = (f"({C_TYPES[dtype.name]}){factor}" for factor in factors)
        if dtype.kind == "f":  # explicit, so that every evaluation of an element rounds alike
            return f"fma({a}, {b}, {total})"
        product = format_operation("mul", [a, b], dtype)
        return format_operation("add", [total, f"({product})"], dtype)

    def _format_identity(self) -> str:
        dtype = self.result.dtype
        low, high = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        identities = {"mul": 1, "and": -1, "max": low, "min": high}
        return format_literal(identities.get(self.combiner, 0), dtype)

    def _has_contiguous_terms(self) -> bool:
        """Whether successive terms, rather than successive results, are adjacent in memory."""
        indices = unravel_index(Index.from_term("probe"), self.result.shape)
        with self.builder.enter_scope() as scope:
            self.get_factors(indices, Index.from_term("term"))
        loads = [load for load in iterate_accesses(scope.statements) if "probe" in str(load.offset)]
        terms = max(loads, key=lambda load: load.buffer.size).offset.terms if loads else ()
        return any(scale == 1 and "term" in str(term) for term, scale in terms)


def _reduce_axes(
    builder: Builder, result: Variable, combiner: str, x: Value, axes: Sequence[int]
) -> Value:
    term_shape = [x.shape[axis] for axis in axes]

    def get_factors(indices: Indices, term: Index) -> list[str]:
        source = insert_indices(indices, axes, unravel_index(term, term_shape))
        return [builder.get_element(x, source)]

    return _Reduction(builder, result, combiner, math.prod(term_shape), get_factors, [x]).lower()


def _lower_reduce(builder: Builder, node: Node, x: Value) -> Value:
    combiner = _COMBINERS[node.primitive]
    return _reduce_axes(builder, node.outputs[0], combiner, x, node.params["axes"])


def get_contracted_shape(node: Node) -> list[int]:
    """Return the lengths of the axes that a `dot_general` sums over."""
    (contracted, _), _ = node.params["dimension_numbers"]
    return [node.inputs[0].shape[axis] for axis in contracted]


def _lower_dot(builder: Builder, node: Node, x: Value, y: Value) -> Value:
    (x_contracted, y_contracted), (x_batch, y_batch) = node.params["dimension_numbers"]
    term_shape, y_start = get_contracted_shape(node), len(x.shape) - len(x_contracted)

    def get_factors(indices: Indices, term: Index) -> list[str]:
        common = [*indices[: len(x_batch)], *unravel_index(term, term_shape)]
        at_x = insert_indices(indices[len(x_batch) : y_start], [*x_batch, *x_contracted], common)
        at_y = insert_indices(indices[y_start:], [*y_batch, *y_contracted], common)
        return [builder.get_element(x, at_x), builder.get_element(y, at_y)]

    term_count = math.prod(term_shape)
    return _Reduction(builder, node.outputs[0], "add", term_count, get_factors, [x, y]).lower()


REDUCTIONS = dict.fromkeys(_COMBINERS, _lower_reduce) | {"dot_general": _lower_dot}
