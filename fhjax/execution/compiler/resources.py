"""Estimate a body's work, and from it choose the threads per run and the shared buffers."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from fhjax.execution.compiler.builder import WARP_SIZE
from fhjax.execution.compiler.statements import Buffer, Kind, Statement

GROUP_SIZES = tuple(2**power for power in range(11))
_SCHEDULER_THREADS = 4 * WARP_SIZE  # that a multiprocessor advances at once
_MAX_SCALAR_WORK = 256  # a program with more has few runs, which gain more from low latency
_MAX_EFFICIENT_WORK = 2**24  # about four million multiply-adds
_MAX_COALESCED_THREADS = 16  # float64 elements in a cache line


@dataclasses.dataclass
class Profile:
    """Statement counts for one iteration of the loops that dominate the time.

    Attributes:
        work: By the number of threads that can share them, the statements for one such thread.
    """

    work: Counter[int] = dataclasses.field(default_factory=Counter)
    access_counts: Counter[Buffer] = dataclasses.field(default_factory=Counter)

    @property
    def suits_one_multiprocessor(self) -> bool:
        """With more work, XLA's matrix products, which use the whole GPU, should be faster."""
        return self.count_statements(1) <= _MAX_EFFICIENT_WORK

    def count_statements(self, group_size: int) -> int:
        """The statements that each thread executes."""
        return sum(count * -(-width // group_size) for width, count in self.work.items())


def estimate_profile(statements: Iterable[Statement], hot_depth: int) -> Profile:
    """Count the statements that lie within at least `hot_depth` loops of unknown length."""
    profile = Profile()

    def visit(block: Iterable[Statement], depth: int, count: int, width: int) -> None:
        for statement in block:
            body, repeat_count = statement.body, statement.repeat_count or 1
            if body is not None and statement.kind is Kind.PARALLEL:
                visit(body, depth, count, width * repeat_count)
            elif body is not None:
                visit(body, depth + (statement.repeat_count is None), count * repeat_count, width)
            elif depth >= hot_depth:
                profile.work[width] += count
                if statement.access:
                    profile.access_counts[statement.access.buffer] += count * width

    visit(statements, 0, 1, 1)
    return profile


def choose_group_size(profile: Profile) -> int:
    """Minimise the product of an iteration's latency and its total work over all threads.

    It depends on the program alone, as it sets the order of sums and so the last bit of a result.
    """

    def estimate_cost(group_size: int) -> int:
        scalar_work = min(profile.work[1], _MAX_SCALAR_WORK) * -(-group_size // _SCHEDULER_THREADS)
        latency = profile.count_statements(group_size) - profile.work[1] + scalar_work
        return group_size * latency**2

    # Fewer threads than this would use only a part of each cache line that they load.
    min_size = min(max(profile.work, default=1) // 2, _MAX_COALESCED_THREADS)
    return min((size for size in GROUP_SIZES if size >= min_size), key=estimate_cost)


def choose_shared_buffers(profile: Profile, group_size: int, shared_limit: int) -> list[Buffer]:
    """Take the most often accessed bytes, while a multiprocessor still holds enough threads.

    Args:
        shared_limit: The bytes of shared memory that one block may have.
    """
    # With one thread a run, global accesses do not coalesce, so fewer threads are worth it.
    resident_count = (4 if group_size == 1 else 8) * WARP_SIZE
    available = shared_limit * min(group_size, resident_count) // resident_count - 256
    counts, shared = profile.access_counts, []
    for buffer in sorted(counts, key=lambda buffer: buffer.byte_count / counts[buffer]):
        if buffer.is_writable and (byte_count := align(buffer.byte_count, 8)) <= available:
            available -= byte_count
            shared.append(buffer)
    return shared


def align(byte_count: int, alignment: int) -> int:
    """Round `byte_count` up to a multiple of `alignment`."""
    return -(-byte_count // alignment) * alignment
