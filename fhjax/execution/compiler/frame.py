"""The values of one region's variables, and the decision when a buffer may be overwritten."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable

from fhjax.execution.compiler.builder import Builder, Value
from fhjax.execution.compiler.ir import Region, Variable
from fhjax.execution.compiler.statements import Buffer
from fhjax.execution.compiler.stores import copy_values, store_values


@dataclasses.dataclass
class Frame:
    """The state of code generation in one region.

    Attributes:
        position: The index of the node that is being emitted.
        pinned: The buffers that an enclosing region reads later.
    """

    builder: Builder
    region: Region
    values: dict[Variable, Value]
    pinned: frozenset[Buffer]
    wrap_constant: Callable[[Variable], Value]
    position: int = 0

    def __post_init__(self) -> None:
        uses = {v: i for i, node in enumerate(self.region.nodes) for v in node.operands}
        self._last_use = uses | dict.fromkeys(self.region.outputs, math.inf)

    def get_value(self, variable: Variable) -> Value:
        return self.values[variable] if variable.constant is None else self.wrap_constant(variable)

    def is_used_later(self, variable: Variable) -> bool:
        return self._last_use.get(variable, -1) > self.position

    def make_child(
        self, region: Region, arguments: Iterable[Value], preserved: Iterable[Value]
    ) -> "Frame":
        """A frame for a region of the current node, which overwrites nothing that is live."""
        values = {v: self.values[v] for v in region.captures}
        values.update(zip(region.inputs, arguments, strict=True))
        live = [*(self.values[v] for v in self.values if self.is_used_later(v)), *preserved]
        pinned = self.pinned.union(*(value.reads for value in live))
        return Frame(self.builder, region, values, pinned, self.wrap_constant)

    def materialize(self, variable: Variable, preserved: Collection[Variable]) -> None:
        """Evaluate `variable` into a buffer: if possible, one that it is computed from."""
        others = [v for v in self._list_live(preserved) if v is not variable]
        buffer = self._evaluate_in_place(self.values[variable], others)
        self.values[variable] = self.builder.wrap_buffer(buffer, variable.shape)

    def claim_buffer(
        self, variable: Variable, preserved: Collection[Variable], inputs: Collection[Variable] = ()
    ) -> Buffer:
        """Return a buffer that holds `variable`, and that the caller may overwrite.

        Args:
            preserved: Operands of the current node that must not read the buffer.
            inputs: Operands that may read it, as the caller reads them before it writes.
        """
        value = self.get_value(variable)
        needed = preserved if value.buffer else [*preserved, *inputs]
        return self._evaluate_in_place(value, self._list_live(needed))

    def release_buffer(self, buffer: Buffer, live: Iterable[Variable] | None = None) -> bool:
        """Make `buffer` free to overwrite, if copying its live readers costs less than it does."""
        if buffer in self.pinned or not buffer.is_writable:
            return False
        live = self._list_live(()) if live is None else live
        readers = [v for v in live if buffer in self.values[v].reads]
        if sum(v.size for v in readers) >= buffer.size:
            return False
        copies = copy_values(self.builder, [self.values[v] for v in readers])
        self.values.update(zip(readers, copies, strict=True))
        return True

    def _evaluate_in_place(self, value: Value, live: list[Variable]) -> Buffer:
        candidates = (b for b in value.reads if (b.size, b.dtype) == (value.size, value.dtype))
        buffer = next((b for b in candidates if self.release_buffer(b, live)), None)
        buffer = buffer or self.builder.allocate_buffer(value)
        if value.buffer is not buffer:
            store_values(self.builder, {buffer: value})
        return buffer

    def _list_live(self, operands: Collection[Variable]) -> list[Variable]:
        readers = (v for v, value in self.values.items() if value.reads)
        return [v for v in readers if self.is_used_later(v) or v in operands]
