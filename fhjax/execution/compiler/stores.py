"""Evaluate arrays into buffers, with their elements divided among the threads of the group."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from fhjax.execution.compiler.builder import Builder, Value
from fhjax.execution.compiler.indexing import LANE, ZERO, Index, Indices, ravel_index, unravel_index
from fhjax.execution.compiler.scalars import C_TYPES
from fhjax.execution.compiler.statements import Buffer, Kind, iterate_accesses

type Stores = Mapping[Buffer, Value]
type Locate = Callable[[Indices], Index]  # from an element's indices to its offset in the buffer

_MAX_STAGED_COUNT = 8  # elements that a thread computes into registers before it writes any
_CHUNK_SIZE = 4  # the same for a longer array, so that several loads are in flight


def store_values(builder: Builder, values: Stores, locate: Locate | None = None) -> None:
    """Write values of one shape in one pass, as if all were computed before any was written."""
    first = next(iter(values.values()))
    locate = locate or (lambda indices: ravel_index(indices, first.shape))
    if first.size <= _MAX_STAGED_COUNT * builder.group_size:
        _store_chunk(builder, values, locate, ZERO, first.size)
        return
    if _reads_other_elements(builder, values, locate):
        values = dict(zip(values, copy_values(builder, list(values.values())), strict=True))
    stride = _CHUNK_SIZE * builder.group_size
    chunk_count, remainder = divmod(first.size, stride)
    with builder.open_loop(chunk_count, Kind.PARALLEL, unroll_count=1) as chunk:
        _store_chunk(builder, values, locate, chunk * stride, stride)
    _store_chunk(builder, values, locate, Index(first.size - remainder), remainder)


def copy_values(builder: Builder, values: Sequence[Value]) -> list[Value]:
    """Evaluate `values` into new buffers."""
    by_buffer = {builder.allocate_buffer(value): value for value in values}
    for group in _group_by_shape(by_buffer):
        store_values(builder, group)
    return [builder.wrap_buffer(buffer, value.shape) for buffer, value in by_buffer.items()]


def assign_values(builder: Builder, values: Stores) -> None:
    """Write values of any shapes, as if all were computed before any was written."""
    pending = {buffer: value for buffer, value in values.items() if value.buffer is not buffer}

    def find_readers(group: Stores) -> list[Buffer]:
        others = (b for b in pending if b not in group)
        return [b for b in others if not group.keys().isdisjoint(pending[b].reads)]

    while pending:
        group = min(_group_by_shape(pending), key=lambda g: sum(b.size for b in find_readers(g)))
        readers = find_readers(group)
        copies = copy_values(builder, [pending[b] for b in readers])
        pending.update(zip(readers, copies, strict=True))
        store_values(builder, {buffer: pending.pop(buffer) for buffer in group})


def _group_by_shape(values: Stores) -> list[dict[Buffer, Value]]:
    groups: dict[tuple[int, ...], dict[Buffer, Value]] = {}
    for buffer, value in values.items():
        groups.setdefault(value.shape, {})[buffer] = value
    return list(groups.values())


def _store_chunk(
    builder: Builder, values: Stores, locate: Locate, start: Index, count: int
) -> None:
    """Compute `count` elements into registers and then write them. A barrier may go between."""
    if not count:
        return
    first, group_size = next(iter(values.values())), builder.group_size
    trip_count = -(-count // group_size)
    registers = {buffer: builder.make_name("staged") for buffer in values}
    for buffer, name in registers.items():
        builder.emit(f"{C_TYPES[buffer.dtype.name]} {name}[{trip_count}];")

    def iterate_elements() -> Iterator[tuple[Index, Indices]]:
        with builder.open_loop(trip_count, Kind.PARALLEL, trip_count, count) as trip:
            local = LANE + trip * group_size
            position = start + local if first.size > 1 else ZERO
            guard = builder.open_guard(local, count, count % group_size > 0)
            with guard, builder.distribute(position, first.size):
                yield trip, unravel_index(position, first.shape)

    for trip, indices in iterate_elements():
        for buffer, value in values.items():
            builder.emit(f"{registers[buffer]}[{trip}] = {builder.get_element(value, indices)};")
    for trip, indices in iterate_elements():
        for buffer, name in registers.items():
            builder.emit_store(buffer, locate(indices), f"{name}[{trip}]")


def _reads_other_elements(builder: Builder, values: Stores, locate: Locate) -> bool:
    """Whether an element is computed from a part of the targets other than the one it replaces."""
    if not any(buffer in values for value in values.values() for buffer in value.reads):
        return False
    indices = unravel_index(Index.from_term("probe"), next(iter(values.values())).shape)
    with builder.enter_scope() as scope:
        for value in values.values():
            builder.get_element(value, indices)
    loads = iterate_accesses(scope.statements)
    return any(load.buffer in values and load.offset != locate(indices) for load in loads)
