"""Asks a communicator questions whose answers are known."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_hpcinvariants.findings import Finding, Report
from pytest_hpcinvariants.frames import user_location
from pytest_hpcinvariants.wording import format_ranks, plural

if TYPE_CHECKING:
    from mpi4py import MPI
    from numpy.typing import NDArray

# Libraries switch algorithm and protocol with the size of a message, so both kinds are tried.
_LONG = 32_768
_MAX_ANSWERS_SHOWN = 4


def check_comm(comm: MPI.Intracomm) -> Report:
    """Verify reductions, broadcasts and a ring against answers that are known beforehand.

    This is a collective: call it on every rank of `comm`, and each gets the same report.

        check_comm(comm).raise_for_errors()
    """
    from mpi4py import MPI

    if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
        raise ValueError("check_comm got COMM_NULL: call it only on members of a live communicator")
    if not hasattr(comm, "Is_inter") or comm.Is_inter():
        raise TypeError(
            f"check_comm needs an intracommunicator, not {type(comm).__name__}: "
            "pass COMM_WORLD or one made from it, and Merge() an intercommunicator first"
        )
    mine = {question: _mistake(got, expected) for question, got, expected in _ask(comm)}
    everyones = comm.allgather(mine)
    # The exchange uses the suspect too, so it must not be able to hide what this rank saw.
    everyones[comm.Get_rank()] = mine

    name = f"{comm.Get_name() or 'an unnamed communicator'} ({plural(comm.Get_size(), 'rank')})"
    findings = []
    for question in mine:
        wrong = {rank: seen[question] for rank, seen in enumerate(everyones) if seen[question]}
        if wrong:
            message = f"on {name}, {question} was wrong on {format_ranks(wrong)}\n{_table(wrong)}"
            findings.append(Finding("comm-sanity", message, "error", tuple(wrong), user_location()))
    return Report(findings)


def _ask(comm: MPI.Intracomm) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
    """Yield each question, the answer that this rank got, and the right one."""
    import numpy as np
    from mpi4py import MPI

    rank, size = comm.Get_rank(), comm.Get_size()
    last, total = size - 1, size * (size + 1) // 2
    one = np.ones(1, "i")
    ramp = np.arange(1.0, _LONG + 1)

    for question, op, sent, expected in [
        ("a logical OR of zeros", MPI.LOR, one * 0, one * 0),
        ("a logical OR with a single 1", MPI.LOR, one * (rank == last), one),
        ("a sum of one integer", MPI.SUM, np.array([rank + 1], "q"), np.array([total], "q")),
        (f"a sum of {_LONG:,} doubles", MPI.SUM, ramp * (rank + 1), ramp * total),
        ("a maximum", MPI.MAX, one * rank, one * last),
    ]:
        got = np.full_like(expected, -1)
        comm.Allreduce(sent, got, op=op)
        yield question, got, expected

    for root, expected in [(0, one * 12345), (last, ramp)]:
        got = expected.copy() if rank == root else np.full_like(expected, -1)
        comm.Bcast(got, root=root)
        yield f"a broadcast of {plural(got.size, 'item')} from rank {root}", got, expected

    # On a duplicate, the ring cannot take or feed the messages that the caller has in flight.
    ring, left = comm.Dup(), (rank - 1) % size
    got = np.full_like(ramp, -1)
    try:
        ring.Sendrecv(ramp + rank, dest=(rank + 1) % size, recvbuf=got, source=left)
    finally:
        ring.Free()
    yield "a message passed round the ring", got, ramp + left


def _mistake(got: NDArray[Any], expected: NDArray[Any]) -> str:
    """Describe the first wrong item, or give "" if there is none."""
    (wrong,) = (got != expected).nonzero()
    if not wrong.size:
        return ""
    where = f" at index {wrong[0]} ({wrong.size:,} wrong in all)" if got.size > 1 else ""
    return f"got {got[wrong[0]]}, expected {expected[wrong[0]]}{where}"


def _table(mistakes: dict[int, str]) -> str:
    ranks_by_mistake: dict[str, list[int]] = {}
    for rank, mistake in mistakes.items():
        ranks_by_mistake.setdefault(mistake, []).append(rank)
    lines = [f"  {format_ranks(ranks)}: {mistake}" for mistake, ranks in ranks_by_mistake.items()]
    if len(lines) > _MAX_ANSWERS_SHOWN:
        lines[_MAX_ANSWERS_SHOWN:] = [f"  ... and {len(lines) - _MAX_ANSWERS_SHOWN:,} more"]
    return "\n".join(lines)
