"""Insert a barrier wherever one thread could access what another one writes."""

from collections.abc import Iterable

from fhjax.execution.compiler.statements import Buffer, Kind, Statement, iterate_accesses

type _Accesses = frozenset[tuple[Buffer, bool, int | None]]  # is_write and partition


def insert_barriers(statements: list[Statement]) -> None:
    """Insert the barriers into `statements`, in place."""
    _visit_block(statements, frozenset(), [])


def _visit_block(block: list[Statement], pending: _Accesses, exits: list[_Accesses]) -> _Accesses:
    """Return the accesses since the last barrier, and append those at each loop exit to `exits`."""
    statements, block[:] = block[:], []
    for statement in statements:
        if statement.kind is Kind.BARRIER:
            pending = frozenset()
        elif statement.kind is Kind.EXIT:
            exits.append(pending)
        elif statement.kind is Kind.BRANCH:
            pending |= _visit_block(statement.body or [], pending, exits)
        elif accesses := _collect_accesses([statement]):
            # For a loop too, as one barrier before it is cheaper than one in each iteration.
            if _has_conflict(pending, accesses):
                block.append(Statement("BARRIER();", Kind.BARRIER))
                pending = frozenset()
            is_loop = statement.kind is Kind.LOOP
            pending = _visit_loop(statement, pending) if is_loop else pending | accesses
        block.append(statement)
    return pending


def _visit_loop(loop: Statement, pending: _Accesses) -> _Accesses:
    """The second pass starts from the accesses that an iteration leaves for the next."""
    exits: list[_Accesses] = []
    carried = _visit_block(loop.body or [], pending, [])
    carried = _visit_block(loop.body or [], pending | carried, exits)
    return frozenset().union(*exits) if exits else pending | carried


def _collect_accesses(statements: Iterable[Statement]) -> _Accesses:
    return frozenset(
        (access.buffer, access.is_write, access.partition)
        for access in iterate_accesses(statements)
        if access.buffer.is_writable
    )


def _has_conflict(earlier: _Accesses, later: _Accesses) -> bool:
    return any(
        buffer is other
        and (is_write or other_is_write)
        and (partition is None or partition != other_partition)
        for buffer, is_write, partition in later
        for other, other_is_write, other_partition in earlier
    )
