"""Arrays as functions of an index, and the builder that turns their elements into statements.

A small array is a list of scalars, which every thread of the group holds. A larger one stays
unevaluated until it is stored or reduced, which fuses the primitives in between.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np

from fhjax.execution.compiler.indexing import ZERO, Index, Indices, ravel_index
from fhjax.execution.compiler.ir import ArrayType
from fhjax.execution.compiler.scalars import C_TYPES, format_selection
from fhjax.execution.compiler.statements import Access, Buffer, Kind, Statement

type Emit = Callable[[Indices], str]

MAX_REGISTER_SIZE = 4
WARP_SIZE = 32
_MAX_COST = 1000


@dataclasses.dataclass(eq=False)
class Value(ArrayType):
    """An immutable array.

    Attributes:
        emit_element: Emits the code for one element, and returns its identifier or literal.
        reads: The buffers that an element is computed from. They must not change while it is live.
        cost: Roughly, the loads and operations for one element.
        buffer: Set if the array is exactly this buffer, in row-major order.
    """

    emit_element: Emit
    reads: tuple[Buffer, ...] = ()
    cost: int = 0
    buffer: Buffer | None = None

    @staticmethod
    def derive(like: ArrayType, emit: Emit, operands: Iterable["Value"], cost: int = 0) -> "Value":
        """Make a value, with the shape and dtype of `like`, that costs `cost` beyond `operands`."""
        operands = dict.fromkeys(operands)
        reads = tuple(dict.fromkeys(buffer for operand in operands for buffer in operand.reads))
        cost = min(cost + sum(operand.cost for operand in operands), _MAX_COST)
        return Value(like.shape, like.dtype, emit, reads, cost)


@dataclasses.dataclass
class Scope:
    """A C++ block under construction, and the identifiers that are visible in it."""

    statements: list[Statement]
    identifiers: collections.ChainMap[tuple, str]


class Builder:
    """Emits the statements that a group of `group_size` threads executes."""

    def __init__(self, group_size: int) -> None:
        self.group_size = group_size
        self.scope = Scope([], collections.ChainMap())
        self._counter = itertools.count()
        self._distribution: tuple[Index, int] | None = None

    def make_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def allocate_buffer(self, like: ArrayType | Buffer, is_writable: bool = True) -> Buffer:
        return Buffer(next(self._counter), like.size, like.dtype, is_writable)

    def emit(self, text: str, kind: Kind = Kind.LINE, access: Access | None = None) -> None:
        self.scope.statements.append(Statement(text, kind, access))

    @contextlib.contextmanager
    def enter_scope(self, scope: Scope | None = None) -> Iterator[Scope]:
        """Emit into `scope`, or into a new one that is not yet part of the body."""
        outer = self.scope
        self.scope = scope or Scope([], outer.identifiers.new_child())
        yield self.scope
        self.scope = outer

    @contextlib.contextmanager
    def open_block(self, header: str, kind: Kind, repeat_count: int | None = 1) -> Iterator[None]:
        with self.enter_scope() as scope:
            yield
        self.scope.statements.append(Statement(header, kind, None, scope.statements, repeat_count))

    @contextlib.contextmanager
    def open_loop(
        self, trip_count: int, kind: Kind, unroll_count: int, repeat_count: int | None = None
    ) -> Iterator[Index]:
        name = self.make_name(Index.UNROLLED_PREFIX if unroll_count > 1 else "i")
        header = f"UNROLL({unroll_count}) for (int {name} = 0; {name} < {trip_count}; ++{name})"
        with self.open_block(header if trip_count > 1 else "", kind, repeat_count or trip_count):
            yield Index.from_term(name) if trip_count > 1 else ZERO

    def open_guard(self, index: Index, limit: int, is_needed: bool) -> AbstractContextManager:
        header = f"if ({index} < {limit})"
        return self.open_block(header, Kind.PARALLEL) if is_needed else contextlib.nullcontext()

    @contextlib.contextmanager
    def distribute(self, position: Index, size: int) -> Iterator[None]:
        """Declare that `position`, which is below `size`, is taken by thread `position % G`."""
        outer, self._distribution = self._distribution, (position, size)
        yield
        self._distribution = outer

    def define(self, dtype: np.dtype, expression: str) -> str:
        """Bind an `expression` of constants to a constant, unless one in scope has its value."""
        key = dtype, expression
        if key not in self.scope.identifiers:
            self.scope.identifiers[key] = self.copy_scalar(dtype, expression)
        return self.scope.identifiers[key]

    def copy_scalar(self, dtype: np.dtype, expression: str, access: Access | None = None) -> str:
        """Bind the current value of `expression` to a new constant."""
        name = self.make_name("v")
        self.emit(f"const {C_TYPES[dtype.name]} {name} = {expression};", access=access)
        return name

    def clamp_index(self, index: Index | str, limit: int) -> Index:
        """Clamp an index, or a scalar of any integer type, to 0 .. `limit`."""
        if not limit:
            return ZERO
        expression = f"{index} < 0 ? 0 : {index} > {limit} ? {limit} : (int){index}"
        return Index.from_term(self.define(np.dtype("int32"), expression))

    def get_element(self, value: Value, indices: Indices = ()) -> str:
        """A scalar, or an axis of length 1, is broadcast."""
        pairs = zip(indices, value.shape, strict=False)
        key = value, tuple(index if length > 1 else ZERO for index, length in pairs)
        if key not in self.scope.identifiers:
            self.scope.identifiers[key] = value.emit_element(key[1])
        return self.scope.identifiers[key]

    def get_elements(self, value: Value) -> list[str]:
        return [self.get_element(value, [*map(Index, at)]) for at in np.ndindex(value.shape)]

    def wrap_scalars(self, like: ArrayType, scalars: Sequence[str]) -> Value:
        def select(indices: Indices) -> str:
            offset = ravel_index(indices, like.shape)
            if not offset.terms:
                return scalars[offset.constant]
            return self.define(like.dtype, format_selection(str(offset), scalars))

        return Value(like.shape, like.dtype, select)

    def wrap_buffer(self, buffer: Buffer, shape: tuple[int, ...]) -> Value:
        """Return the current contents of `buffer`."""

        def load(indices: Indices) -> str:
            offset = ravel_index(indices, shape)
            access = self._describe_access(buffer, offset, is_write=False)
            expression = f"LOAD({buffer.name}, {offset.format_offset()})"
            return self.copy_scalar(buffer.dtype, expression, access)

        return Value(shape, buffer.dtype, load, (buffer,), 1, buffer)

    def load_if_small(self, value: Value) -> Value:
        is_small = value.size <= MAX_REGISTER_SIZE
        return self.wrap_scalars(value, self.get_elements(value)) if is_small else value

    def emit_store(self, buffer: Buffer, offset: Index, scalar: str) -> None:
        access = self._describe_access(buffer, offset, is_write=True)
        self.emit(f"STORE({buffer.name}, {offset.format_offset()}, {scalar});", access=access)

    def _describe_access(self, buffer: Buffer, offset: Index, is_write: bool) -> Access:
        """In partition p, element e is thread `e % p % G`'s, and in partition 0 `e % G`'s."""
        partition = None
        if self._distribution:
            position, size = self._distribution
            start = offset - position
            if start.is_multiple_of(self.group_size):
                partition = 0
            if start.is_multiple_of(size) and size % self.group_size and size < buffer.size:
                partition = size
        return Access(buffer, offset, is_write, partition)
