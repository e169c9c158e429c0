"""The flattened program: primitives, loops and branches, with no calls and no key types."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np


class UnsupportedError(ValueError):
    """The program uses a primitive or a dtype that the compiler does not support."""


@dataclasses.dataclass(eq=False)
class ArrayType:
    """A shape and a dtype. Instances are compared by identity."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False)
class Variable(ArrayType):
    """An input or output of a node, with its value if that is known at compile time."""

    constant: np.ndarray | None = None

    @property
    def uniform_value(self) -> Any:
        """The value of every element of a scalar or broadcast constant, and otherwise None."""
        if self.constant is None or not self.size:
            return None
        return None if self.size > 1 and any(self.constant.strides) else self.constant.flat[0]


@dataclasses.dataclass(eq=False)
class Node:
    """One primitive. `while` has a predicate and a body region, and `cond` one for each branch."""

    primitive: str
    inputs: list[Variable]
    outputs: list[Variable]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    regions: list["Region"] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def captures(self) -> list[Variable]:
        return list(dict.fromkeys(v for region in self.regions for v in region.captures))

    @property
    def operands(self) -> list[Variable]:
        return self.inputs + self.captures


@dataclasses.dataclass(eq=False)
class Region:
    """A block of nodes, which may read the variables of the regions that enclose it."""

    inputs: list[Variable]
    nodes: list[Node]
    outputs: list[Variable]

    @functools.cached_property
    def captures(self) -> list[Variable]:
        """The variables of enclosing regions that it reads."""
        defined = {*self.inputs, *(v for node in self.nodes for v in node.outputs)}
        read = dict.fromkeys([*(v for node in self.nodes for v in node.operands), *self.outputs])
        return [v for v in read if v not in defined and v.constant is None]
