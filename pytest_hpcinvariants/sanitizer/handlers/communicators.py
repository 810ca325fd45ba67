"""Making and freeing communicators."""

from __future__ import annotations

from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.handlers.table import Real, Table
from pytest_hpcinvariants.sanitizer.peers.matching import is_waiting
from pytest_hpcinvariants.sanitizer.session import Session
from pytest_hpcinvariants.sanitizer.state.communicators import UNKNOWN_ORIGIN, adopt
from pytest_hpcinvariants.sanitizer.state.operations import Operation
from pytest_hpcinvariants.sanitizer.state.records import Call, Collective

TABLE = Table()


@TABLE.handles(MPI.Comm, "Dup", "Clone", "Dup_with_info", "Create", "Split", "Split_type")
@TABLE.handles(
    MPI.Intracomm, "Create_cart", "Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent"
)
@TABLE.handles(MPI.Cartcomm, "Sub")
def derive(
    session: Session, call: Call, real: Real, comm: MPI.Comm, /, *args: Any, **kwargs: Any
) -> Any:
    parent, origin = session.comm(comm), UNKNOWN_ORIGIN
    if parent is not None:
        name = "Dup" if call.method in ("Clone", "Dup_with_info") else call.method
        session.meet(parent, Collective(call, name), blocks=True)
        origin = parent.next_origin()
    return _made(session, call, real(comm, *args, **kwargs), origin)


@TABLE.handles(MPI.Intracomm, "Create_group", "Create_from_group", "Create_intercomm")
@TABLE.handles(MPI.Intercomm, "Merge", "Create_from_groups")
def create(session: Session, call: Call, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """These are not collective over one intracommunicator."""
    return _made(session, call, real(*args, **kwargs), UNKNOWN_ORIGIN)


@TABLE.handles(MPI.Comm, "Idup", "Idup_with_info")
def start_dup(
    session: Session, call: Call, real: Real, comm: MPI.Comm, /, *args: Any, **kwargs: Any
) -> Any:
    parent = session.comm(comm)
    if parent is None:
        return real(comm, *args, **kwargs)
    operation, origin = Operation(call), parent.next_origin()
    operation.meeting = session.meet(parent, Collective(call, "Idup"), blocks=False)
    child, request = real(comm, *args, **kwargs)
    operation.on_completion = lambda: _made(session, call, child, origin)
    with session.lock:
        session.start(operation, lambda: request)
    return child, request


@TABLE.handles(MPI.Comm, "Free", "Disconnect")
def free(session: Session, call: Call, real: Real, comm: MPI.Comm) -> None:
    """Collective in name only: libraries do not synchronize, and programs rely on that."""
    known, handle = session.comm(comm), comm.handle
    with session.lock:
        if known is not None:
            session.channel.drain()
            session.taken.update(
                (note.call.rank, note.serial)
                for note in session.matcher.unpaired()
                if note.key == known.key and not is_waiting(note, known)
            )
    real(comm)
    with session.lock:
        session.made.pop((MPI.Comm, handle), None)
        if known is not None:
            known.mark_freed()  # MPI may put off its own callback
            session.freed_keys.add(known.key)


def _made(session: Session, call: Call, comm: MPI.Comm, origin: int) -> MPI.Comm:
    if comm:
        with session.lock:
            session.made[MPI.Comm, comm.handle] = (comm, call, session.owner)
            adopt(comm, origin, f"the communicator from {call.method} at {call.location}")
    return comm
