"""Measure a compiled CUDA kernel from its SASS listing, which needs no GPU.

The loops are the natural loops of the control-flow graph. An edge is a back edge if its target,
the header, dominates its source. The loop's body is every instruction that reaches the source
without passing through the header, and back edges with the same header form one loop.

The graph covers only the execution of a converged warp. `BRA.DIV` is never taken and `BRA.CONV`
always is, so the divergence handlers, which jump back without forming loops, are unreachable. So
are subroutines, such as the slow path of a division: a call counts as one instruction.
"""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

_LABEL = re.compile(r"(\S+):\s*$")
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")
_LOCAL_LABEL = re.compile(r"\.L_\w+")
_PREDICATE_OPERAND = re.compile(r"\s*!?U?P\d")


class Loop(NamedTuple):
    """A natural loop.

    Attributes:
        address: The byte address of the header.
        depth: 1 for an outermost loop, 2 for a loop nested in it, and so on.
        instruction_count: The size of the body, including nested loops.
        has_float64: Whether the body does float64 arithmetic.
    """

    address: int
    depth: int
    instruction_count: int
    has_float64: bool


class ResourceUsage(NamedTuple):
    """The resources of one thread.

    Attributes:
        registers: The number of 32-bit registers.
        stack_bytes: The size of the stack in local memory.
        spill_instruction_count: The number of `STL` and `LDL` instructions, which access spilled
            registers and local arrays.
    """

    registers: int
    stack_bytes: int
    spill_instruction_count: int


class _Instruction(NamedTuple):
    address: int
    is_conditional: bool
    opcode: str
    operands: str


def find_nvdisasm() -> str | None:
    """Locate `nvdisasm` in the `nvidia-cuda-nvdisasm` wheel or in a CUDA toolkit.

    Returns:
        The path of the executable, or None if it is not installed.
    """
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:  # early releases of cuda-pathfinder locate only libraries
        return shutil.which("nvdisasm")
    return find_nvidia_binary_utility("nvdisasm")


def disassemble_cubin(cubin: bytes) -> str:
    """Run `nvdisasm` on a cubin.

    Args:
        cubin: The compiled module.

    Returns:
        The listing, including the data sections.

    Raises:
        FileNotFoundError: If `nvdisasm` is not installed.
        ValueError: If `nvdisasm` rejects `cubin`.
    """
    executable = find_nvdisasm()
    if executable is None:
        raise FileNotFoundError("nvdisasm was not found: install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.cubin")
        path.write_bytes(cubin)
        result = subprocess.run([executable, path], capture_output=True, text=True, check=False)
    if result.returncode:
        raise ValueError(f"nvdisasm rejected cubin: {result.stderr.strip()}")
    return result.stdout


def find_loops(listing: str) -> list[Loop]:
    """Find the natural loops of a kernel, by the method in the module's docstring.

    Args:
        listing: The output of `nvdisasm` for a cubin with one kernel.

    Returns:
        The loops, in order of address.

    Raises:
        ValueError: If `listing` does not have exactly one kernel.
    """
    instructions, labels = _parse_listing(listing)
    successors = [
        _get_successors(index, instructions, labels) for index in range(len(instructions))
    ]
    reachable = _find_reachable(0, successors)
    predecessors: list[list[int]] = [[] for _ in instructions]
    for source in reachable:
        for target in successors[source]:
            predecessors[target].append(source)

    bodies = {}
    # A header is the entry point or has several predecessors. In a rotated loop it is not the
    # target of the backward branch, so the addresses do not identify it.
    for header in (index for index in reachable if index == 0 or len(predecessors[index]) > 1):
        undominated = _find_reachable(0, successors, excluded=header)
        latches = [source for source in predecessors[header] if source not in undominated]
        if latches:
            paths = (_find_reachable(latch, predecessors, excluded=header) for latch in latches)
            bodies[header] = {header}.union(*paths)
    return [
        Loop(
            address=instructions[header].address,
            depth=sum(header in other for other in bodies.values()),
            instruction_count=len(body),
            has_float64=any(instructions[i].opcode.startswith(("DADD", "DFMA")) for i in body),
        )
        for header, body in sorted(bodies.items())
    ]


def count_step_instructions(cubin: bytes, depth: int = 3) -> int:
    """Count the instructions in the body of a kernel's step loop.

    The step loop is the largest loop at nesting level `depth`, or at the deepest level if no loop
    is nested that deeply. A loop with float64 arithmetic goes before one without, which only draws
    random bits. The count is static: it includes every branch of the body, and each nested loop
    once. It is per step only if the compiler did not unroll the loop.

    Args:
        cubin: A compiled module with one kernel.
        depth: The nesting level of the step loop, where 1 is outermost.

    Returns:
        The number of SASS instructions.

    Raises:
        ValueError: If `depth` is below 1, or `cubin` is not one kernel with a loop.
    """
    if depth < 1:
        raise ValueError(f"depth must be at least 1, got {depth}")
    loops = [loop for loop in find_loops(disassemble_cubin(cubin)) if loop.depth <= depth]
    if not loops:
        raise ValueError("the kernel in cubin has no loop")
    return max(
        loops, key=lambda loop: (loop.depth, loop.has_float64, loop.instruction_count)
    ).instruction_count


def get_resource_usage(cubin: bytes) -> ResourceUsage:
    """Read a kernel's use of registers and local memory.

    Args:
        cubin: A compiled module with one kernel.

    Returns:
        The resources of one thread.

    Raises:
        ValueError: If `cubin` does not have exactly one kernel.
    """
    listing = disassemble_cubin(cubin)
    instructions, _ = _parse_listing(listing)
    return ResourceUsage(
        registers=_read_attribute(listing, "EIATTR_REGCOUNT"),
        stack_bytes=_read_attribute(listing, "EIATTR_MIN_STACK_SIZE"),
        spill_instruction_count=sum(
            instruction.opcode.partition(".")[0] in ("STL", "LDL") for instruction in instructions
        ),
    )


def _read_attribute(listing: str, name: str) -> int:
    """Read the word that follows the kernel's symbol index in an `.nv.info` entry."""
    match = re.search(rf"{name}\b.*?index@.*?\.word\s+(0x[0-9a-f]+)", listing, re.DOTALL)
    if match is None:
        raise ValueError(f"the listing has no attribute {name}")
    return int(match[1], 16)


def _parse_listing(listing: str) -> tuple[list[_Instruction], dict[str, int]]:
    """Return the instructions, and the index of the instruction at each label."""
    instructions: list[_Instruction] = []
    labels = {}
    for line in listing.splitlines():
        if match := _LABEL.match(line):
            labels[match[1]] = len(instructions)
        elif match := _INSTRUCTION.match(line):
            address, guard, opcode, operands = match.groups()
            is_conditional = bool(guard or _PREDICATE_OPERAND.match(operands))
            instructions.append(_Instruction(int(address, 16), is_conditional, opcode, operands))
    kernel_count = sum(instruction.address == 0 for instruction in instructions)
    if kernel_count != 1:
        raise ValueError(f"expected exactly 1 kernel, got {kernel_count}")
    return instructions, labels


def _get_successors(
    index: int, instructions: list[_Instruction], labels: dict[str, int]
) -> list[int]:
    """Return the indices of the instructions that a converged warp can execute next."""
    _, is_conditional, opcode, operands = instructions[index]
    mnemonic, *modifiers = opcode.split(".")
    following = [index + 1] if index + 1 < len(instructions) else []
    targets = [labels[label] for label in _LOCAL_LABEL.findall(operands)]
    if mnemonic in ("EXIT", "RET"):
        return following if is_conditional else []
    # On sm_80 the exit from a long loop can be a conditional CALL to a local label.
    is_branch = mnemonic in ("BRA", "BRX", "BRXU") or (mnemonic == "CALL" and bool(targets))
    if not is_branch or "DIV" in modifiers:
        return following
    return targets + following if is_conditional and "CONV" not in modifiers else targets


def _find_reachable(start: int, edges: list[list[int]], excluded: int | None = None) -> set[int]:
    """Return the nodes that are reachable from `start` without entering `excluded`."""
    visited, pending = set(), [start]
    while pending:
        node = pending.pop()
        if node != excluded and node not in visited:
            visited.add(node)
            pending.extend(edges[node])
    return visited
