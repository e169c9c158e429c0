"""The kernel's body as a tree of statements, each with the memory that it accesses."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fhjax.execution.compiler.indexing import Index


@dataclasses.dataclass(eq=False)
class Buffer:
    """Memory of one run, or read-only memory that all runs share."""

    serial: int  # in order of creation
    size: int
    dtype: np.dtype
    is_writable: bool = True

    @property
    def name(self) -> str:
        return f"buffer{self.serial}"

    @property
    def byte_count(self) -> int:
        return self.size * self.dtype.itemsize


class Access(NamedTuple):
    """Accesses with one `partition`, other than None, reach an element from the same thread."""

    buffer: Buffer
    offset: Index
    is_write: bool
    partition: int | None


class Kind(enum.Enum):
    """A statement's role, for the insertion of barriers and the estimate of work."""

    LINE = enum.auto()
    BARRIER = enum.auto()
    EXIT = enum.auto()  # from the enclosing loop, under a condition
    LOOP = enum.auto()  # the threads of a group take this and a branch together
    BRANCH = enum.auto()
    PARALLEL = enum.auto()  # each thread has its own elements, so it can hold no barrier


@dataclasses.dataclass(eq=False)
class Statement:
    """A line of C++, or a block with the header `text`.

    Attributes:
        repeat_count: How often a block's body runs, over all threads. None if that is not static.
    """

    text: str
    kind: Kind = Kind.LINE
    access: Access | None = None
    body: list["Statement"] | None = None
    repeat_count: int | None = 1


def iterate_accesses(statements: Iterable[Statement]) -> Iterator[Access]:
    """Yield the memory accesses of `statements`, and of the blocks nested in them."""
    for statement in statements:
        if statement.access:
            yield statement.access
        yield from iterate_accesses(statement.body or ())


def format_block(statements: Iterable[Statement], indent: str = "  ") -> Iterator[str]:
    """Yield the lines of C++ source of `statements`."""
    for statement in statements:
        if statement.body is None:
            yield indent + statement.text
        else:
            yield f"{indent}{statement.text} {{"
            yield from format_block(statement.body, indent + "  ")
            yield indent + "}"
