"""Windows, one-sided calls, and the synchronization that completes them."""

from __future__ import annotations

import functools
import operator
from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.findings import is_ignored
from pytest_hpcinvariants.sanitizer.handlers.table import Real, Table
from pytest_hpcinvariants.sanitizer.rules import one_sided as rules
from pytest_hpcinvariants.sanitizer.session import Session
from pytest_hpcinvariants.sanitizer.state import regions
from pytest_hpcinvariants.sanitizer.state.communicators import UNKNOWN_ORIGIN, world_ranks
from pytest_hpcinvariants.sanitizer.state.datatypes import type_map
from pytest_hpcinvariants.sanitizer.state.footprints import Footprint
from pytest_hpcinvariants.sanitizer.state.operations import Operation
from pytest_hpcinvariants.sanitizer.state.records import Access, Call, Collective, Kind, Payload
from pytest_hpcinvariants.sanitizer.state.windows import Epoch, Window, window

TABLE = Table()

_ACCESSES: dict[tuple[str, ...], tuple[Kind, str]] = {
    ("Put", "Rput"): ("write", "origin target_rank target"),
    ("Get", "Rget"): ("read", "origin target_rank target"),
    ("Accumulate", "Raccumulate"): ("atomic write", "origin target_rank target op"),
    ("Get_accumulate", "Rget_accumulate"): ("atomic write", "origin result target_rank target op"),
    ("Fetch_and_op",): ("atomic write", "origin result target_rank target_disp op"),
    ("Compare_and_swap",): ("atomic write", "origin compare result target_rank target_disp"),
}


@TABLE.handles(MPI.Win, "Create", "Allocate", "Allocate_shared", "Create_dynamic")
def create(session: Session, call: Call, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    comms = (each for each in (*args, *kwargs.values()) if isinstance(each, MPI.Comm))
    parent = session.comm(next(comms, MPI.COMM_SELF))
    if parent is None:
        return real(*args, **kwargs)
    session.meet(parent, Collective(call, f"Win.{call.method}"), blocks=True)
    win = real(*args, **kwargs)
    name = f"the window from {call.method} at {call.location}"
    Window(win, parent.comm.Split(), parent.next_origin(), name)
    with session.lock:
        session.made[MPI.Win, win.handle] = (win, call, session.owner)
    return win


@TABLE.handles(MPI.Win, "Free")
def free(session: Session, call: Call, real: Real, win: MPI.Win) -> None:
    if (known := window(win)) is not None:
        session.meet(known.comm, Collective(call, "Win.Free"), blocks=True)
    with session.lock:
        session.made.pop((MPI.Win, win.handle), None)
        # Their buffers may lie in the window, and go with it.
        for operations in session.epochs.pop(win.handle, Epoch()).pending.values():
            for operation in operations:
                session.forget(operation)
    real(win)


def _access(
    kind: Kind,
    names: list[str],
    session: Session,
    call: Call,
    real: Real,
    win: MPI.Win,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = dict(zip(names, args, strict=False)) | kwargs
    rank: Any = given.get("target_rank")
    if not win or not hasattr(rank, "__index__") or not 0 <= rank < win.group_size:
        return real(win, *args, **kwargs)
    rank = operator.index(rank)
    origin = regions.simple(given.get("origin"), writes=kind == "read")
    result = regions.simple(given.get("result"), writes=True)
    if given.get("op") == MPI.NO_OP:
        kind = "atomic read"
    used = [r for r in (None if kind == "atomic read" else origin, result) if r is not None]
    target = _target(given.get("target", given.get("target_disp")), origin)
    with session.lock:
        epoch = session.epochs.setdefault(win.handle, Epoch())
        access = target and _judge_target(session, call, kind, window(win), rank, *target)
        if origin is not None and target is not None:
            session.found(rules.target_type_mismatch(call, origin.payload, target[2]))
    session.admit(call, used)
    filled = [region.nbytes for region in used if region.writes]
    poison = target is not None and filled == [target[1].nbytes] and rank != win.group_rank
    operation = Operation(call, used)
    with session.lock:
        # Compare_and_swap is often given one array for both `compare` and `result`.
        session.watch(operation, poison and "compare" not in given)
        session.start(operation, lambda: real(win, *args, **kwargs))
        if operation.incoming is not None:
            operation.incoming.look()
        epoch.pending.setdefault(rank, []).append(operation)
        if access is not None and epoch.accesses is not None:
            epoch.accesses.setdefault(rank, []).append(access)
    return operation.request


def _target(spec: Any, origin: regions.Region | None) -> tuple[int, Footprint, Payload] | None:
    """The displacement, and what lies there. The count and datatype default to the origin's."""
    fields = list(spec) if isinstance(spec, list | tuple) else [] if spec is None else [spec]
    if origin is None and len(fields) != 3:
        return None
    try:
        types = type_map(fields[2]) if len(fields) > 2 or origin is None else origin.types
        count = (
            operator.index(fields[1])
            if len(fields) > 1 or origin is None
            else origin.payload.items()
        )
        displacement = operator.index(fields[0]) if fields else 0
    except (*regions.UNREADABLE, AttributeError):
        return None
    if count <= 0 or not types.size:
        return None
    return displacement, types.repeated(count), Payload(types.runs, types.size, count)


def _judge_target(
    session: Session,
    call: Call,
    kind: Kind,
    known: Window | None,
    rank: int,
    displacement: int,
    footprint: Footprint,
    payload: Payload,
) -> Access | None:
    if known is None:
        return None
    size, unit = known.shapes[rank]
    offset, target = displacement * unit, known.comm.members[rank]
    if size is not None:
        low, high = offset + footprint.low, offset + footprint.high
        session.found(rules.outside_window(call, target, low, high, size, unit))
    if footprint.dense:
        return Access(call, kind, [(offset + footprint.low, offset + footprint.high)])
    starts, ends = ((each + offset).tolist() for each in footprint.spans)
    return Access(call, kind, list(zip(starts, ends, strict=True))) if footprint.exact else None


@TABLE.handles(MPI.Win, "Fence")
def fence(session: Session, call: Call, real: Real, win: MPI.Win, assertion: int = 0) -> None:
    known = window(win) or _adopt(session, win)
    if known is not None:
        session.meet(known.comm, Collective(call, "Fence"), blocks=True)
    real(win, assertion)
    with session.lock:
        epoch = _complete(session, call, win, None)
        accesses = epoch.accesses or {}
        epoch.accesses = None if assertion & MPI.MODE_NOSUCCEED else {}
    if known is None or is_ignored("rma-conflict"):
        return
    # Each rank judges its own window, and all raise together, so that they stay in step.
    comm = known.comm
    arrived = comm.comm.alltoall([accesses.get(rank, []) for rank in range(comm.size)])
    conflict = rules.conflict(session.rank, [each for some in arrived for each in some], comm.name)
    first = next(filter(None, comm.comm.allgather(conflict)), None)
    with session.lock:
        session.found(first)


@TABLE.handles(MPI.Win, "Lock", "Lock_all", "Start")
def leave_fences(
    session: Session, call: Call, real: Real, win: MPI.Win, /, *args: Any, **kwargs: Any
) -> None:
    real(win, *args, **kwargs)
    with session.lock:
        session.epochs.setdefault(win.handle, Epoch()).accesses = None


@TABLE.handles(MPI.Win, "Unlock", "Flush", "Flush_local")
def complete_to_one(session: Session, call: Call, real: Real, win: MPI.Win, rank: int) -> None:
    real(win, rank)
    with session.lock:
        _complete(session, call, win, operator.index(rank))


@TABLE.handles(MPI.Win, "Unlock_all", "Flush_all", "Flush_local_all", "Complete")
def complete_to_all(session: Session, call: Call, real: Real, win: MPI.Win) -> None:
    real(win)
    with session.lock:
        _complete(session, call, win, None)


def _complete(session: Session, call: Call, win: MPI.Win, rank: int | None) -> Epoch:
    epoch = session.epochs.setdefault(win.handle, Epoch())
    for target in list(epoch.pending) if rank is None else [rank]:
        for operation in epoch.pending.pop(target, ()):
            if operation in session.in_flight.operations:
                session.complete(operation, call, None)
                if operation.request is None:
                    session.in_flight.remove(operation)
    return epoch


def _adopt(session: Session, win: MPI.Win) -> Window | None:
    """A fence is the first call in which all ranks of a window that was made unseen take part."""
    if not win or world_ranks(win.Get_group()) is None:
        return None
    group = win.Get_group()
    private = session.channel.communicator_for(group)
    group.Free()
    return Window(win, private, UNKNOWN_ORIGIN, win.name or "a window made earlier")


for _names, (_kind, _parameters) in _ACCESSES.items():
    TABLE.handles(MPI.Win, *_names)(functools.partial(_access, _kind, _parameters.split()))
