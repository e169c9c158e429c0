"""Assemble a kernel from a jaxpr: its arguments, its memory and its source."""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Sequence

import numpy as np
from jax.extend.core import Jaxpr

from fhjax.execution.compiler import barriers, resources
from fhjax.execution.compiler.builder import MAX_REGISTER_SIZE, WARP_SIZE, Builder, Value
from fhjax.execution.compiler.flatten import flatten_jaxpr
from fhjax.execution.compiler.frame import Frame
from fhjax.execution.compiler.generate import emit_region
from fhjax.execution.compiler.ir import Region, Variable
from fhjax.execution.compiler.scalars import C_TYPES, format_literal
from fhjax.execution.compiler.statements import Buffer, Statement, format_block, iterate_accesses
from fhjax.execution.compiler.stores import assign_values

_CACHE_LINE_BYTES = 128


class Role(enum.Enum):
    """How a kernel takes one input of the jaxpr."""

    COMMON = enum.auto()  # one array for all runs
    PER_RUN = enum.auto()  # with a leading axis of runs
    STATE = enum.auto()  # the same, and the i-th such input is overwritten by the i-th output


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """The device function `execute_run`, for a back end to wrap. Its source is plain C++.

    Its pointers are the constants, the inputs that are not state, the outputs, and scratch memory.
    Empty arrays are left out. The back end defines DEVICE, BUFFER, LOAD, STORE, BARRIER, SHUFFLE,
    UNROLL, PREVENT_HOISTING, `cast_bits`, `choose` and `keep_in_register`.

    Attributes:
        pointer_types: The C++ type of each pointer.
        scratch_bytes, shared_bytes: The global and shared memory of one run.
    """

    source: str
    pointer_types: list[str]
    constants: list[np.ndarray]
    outputs: list[Variable]
    group_size: int
    scratch_bytes: int
    shared_bytes: int
    profile: resources.Profile

    @property
    def runs_per_block(self) -> int:
        return max(WARP_SIZE // self.group_size, 1)


def build_kernel(
    jaxpr: Jaxpr,
    roles: Sequence[Role],
    shared_limit: int,
    hot_depth: int = 0,
    group_size: int | None = None,
) -> Kernel:
    """Generate the kernel that evaluates `jaxpr` once for each run.

    Args:
        jaxpr: A closed jaxpr with no keys among its inputs and outputs.
        roles: One for each input.
        shared_limit: The bytes of shared memory that the device allows a block.
        hot_depth: The number of `while` loops around the code that dominates the time.
        group_size: The threads per run, a power of two. By default it follows from the work.

    Raises:
        UnsupportedError: naming the primitive or the type that cannot be compiled.
    """
    region = flatten_jaxpr(jaxpr)
    body = _Body(region, roles, group_size or WARP_SIZE)
    profile = resources.estimate_profile(body.statements, hot_depth)
    if not group_size and (best_size := resources.choose_group_size(profile)) != WARP_SIZE:
        body = _Body(region, roles, best_size)
        profile = resources.estimate_profile(body.statements, hot_depth)
    shared = resources.choose_shared_buffers(profile, body.builder.group_size, shared_limit)
    return body.assemble(shared, profile)


class _Body:
    """The statements of one run, and the buffers that are the kernel's arguments."""

    def __init__(self, region: Region, roles: Sequence[Role], group_size: int) -> None:
        self.builder = builder = Builder(group_size)
        self._region = region
        self._constants: dict[Buffer, np.ndarray] = {}
        self._inputs = {
            builder.allocate_buffer(variable, is_writable=role is Role.STATE): role
            for variable, role in zip(region.inputs, roles, strict=True)
        }
        values = {
            variable: builder.load_if_small(builder.wrap_buffer(buffer, variable.shape))
            for variable, buffer in zip(region.inputs, self._inputs, strict=True)
        }
        wrap_constant = functools.cache(self._wrap_constant)
        results = emit_region(Frame(builder, region, values, frozenset(), wrap_constant))
        self._outputs = [buffer for buffer in self._inputs if buffer.is_writable]
        self._outputs += map(builder.allocate_buffer, region.outputs[len(self._outputs) :])
        assign_values(builder, dict(zip(self._outputs, results, strict=True)))
        self.statements = builder.scope.statements

    def _wrap_constant(self, variable: Variable) -> Value:
        array, dtype = np.asarray(variable.constant), variable.dtype
        if variable.uniform_value is not None:
            literal = format_literal(variable.uniform_value, dtype)
            return Value(variable.shape, dtype, lambda _: literal)
        if variable.size <= MAX_REGISTER_SIZE:
            literals = [format_literal(x, dtype) for x in array.flat]
            return self.builder.wrap_scalars(variable, literals)
        buffer = self.builder.allocate_buffer(variable, is_writable=False)
        self._constants[buffer] = array
        return self.builder.wrap_buffer(buffer, variable.shape)

    def assemble(self, shared: list[Buffer], profile: resources.Profile) -> Kernel:
        group_size = self.builder.group_size
        outputs = self._add_transfers(shared)
        _prevent_hoisting(self.statements)
        if group_size > 1:
            barriers.insert_barriers(self.statements)

        inputs = [buffer for buffer in self._inputs if not buffer.is_writable]
        arguments = [b for b in (*self._constants, *inputs, *outputs) if b.size]
        addresses = {}
        for index, buffer in enumerate(arguments):
            is_common = buffer in self._constants or self._inputs.get(buffer) is Role.COMMON
            addresses[buffer] = f"pointer{index} + run * {0 if is_common else buffer.size}"
        accessed = dict.fromkeys(access.buffer for access in iterate_accesses(self.statements))
        scratch = [b for b in accessed if b not in addresses and b not in shared]
        scratch_bytes = _assign_addresses(scratch, "scratch", _CACHE_LINE_BYTES, addresses)
        for buffer in addresses.keys() & profile.access_counts.keys():
            if "run * 0" not in addresses[buffer]:
                addresses[buffer] = f"keep_in_register({addresses[buffer]})"
        shared_bytes = _assign_addresses(shared, "shared", 8, addresses)
        if shared_bytes:  # so that the runs of one warp start in different banks
            shared_bytes = resources.align(shared_bytes, 128) + 8 * group_size % 128

        types = [f"{_format_type(b)}*" for b in arguments] + ["unsigned char*"]
        parameters = "".join(f"{c_type} pointer{i}, " for i, c_type in enumerate(types))
        lines = [
            f"DEVICE void execute_run({parameters}",
            "    unsigned char* shared, long long run, int lane) {",
            f"  unsigned char* const scratch = pointer{len(arguments)} + run * {scratch_bytes};",
            *(
                f"  BUFFER({_format_type(buffer)}, {buffer.name}, {address}, {buffer.size});"
                for buffer, address in addresses.items()
            ),
            *format_block(self.statements),
            "}",
        ]
        return Kernel(
            source="\n".join(lines),
            pointer_types=types,
            constants=list(self._constants.values()),
            outputs=self._region.outputs,
            group_size=group_size,
            scratch_bytes=scratch_bytes,
            shared_bytes=shared_bytes,
            profile=profile,
        )

    def _add_transfers(self, shared: list[Buffer]) -> list[Buffer]:
        """Copy outputs in shared memory in and out. Return every output's global buffer."""
        builder = self.builder

        def copy_buffers(pairs: Iterable[tuple[Buffer, Buffer]]) -> None:
            assign_values(builder, {to: builder.wrap_buffer(b, (b.size,)) for b, to in pairs})

        backing = {b: builder.allocate_buffer(b) for b in self._outputs if b in shared}
        copy_buffers(backing.items())
        with builder.enter_scope() as prologue:
            copy_buffers((backing[b], b) for b in backing if b in self._inputs)
        self.statements[:0] = prologue.statements
        return [backing.get(buffer, buffer) for buffer in self._outputs]


def _prevent_hoisting(statements: list[Statement]) -> None:
    """Addresses that were hoisted out of an outermost loop would hold registers throughout it."""
    for statement in statements:
        if statement.body and statement.repeat_count is None:
            statement.body.insert(0, Statement("PREVENT_HOISTING(lane);"))


def _assign_addresses(
    buffers: list[Buffer], base: str, alignment: int, addresses: dict[Buffer, str]
) -> int:
    """Lay `buffers` out from the pointer `base`, and return their total bytes."""
    offset = 0
    for buffer in buffers:
        addresses[buffer] = f"({_format_type(buffer)}*)({base} + {offset})"
        offset += resources.align(buffer.byte_count, alignment)
    return offset


def _format_type(buffer: Buffer) -> str:
    return ("" if buffer.is_writable else "const ") + C_TYPES[buffer.dtype.name]
