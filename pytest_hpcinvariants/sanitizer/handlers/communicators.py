"""Making and freeing communicators."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Collection, Iterable
from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants import calls
from pytest_hpcinvariants.findings import is_ignored
from pytest_hpcinvariants.sanitizer.handlers.blocking import compare, make_together, rendezvous
from pytest_hpcinvariants.sanitizer.rules.arguments import invalid
from pytest_hpcinvariants.sanitizer.rules.requests import copy_used_early
from pytest_hpcinvariants.sanitizer.rules.wording import place_of
from pytest_hpcinvariants.sanitizer.session import Session
from pytest_hpcinvariants.sanitizer.state.communicators import (
    UNKNOWN_ORIGIN,
    Communicator,
    adopt,
    communicator,
    world_ranks,
)
from pytest_hpcinvariants.sanitizer.state.history import EVERYTHING
from pytest_hpcinvariants.sanitizer.state.operations import Operation
from pytest_hpcinvariants.sanitizer.state.records import Caller, Part


def make(session: Session, call: Caller, event: calls.NewCommCall) -> Any:
    parent, family = communicator(event.comm), event.method.family
    _check_arguments(session, call, event)
    if parent is not None and event.method.form == "nonblocking":
        return _start_dup(session, call, event, parent)
    if parent is None or family == "Create_group":  # not collective over one communicator
        if parent is not None:
            _meet_group(session, call, event, parent)
        comm = session.proceed(event)
        session.history.acquire(EVERYTHING)
        return comm if isinstance(comm, tuple) else _made(session, call, comm, UNKNOWN_ORIGIN)
    if family == "Create_intercomm":
        _meet_other_group(session, call, event, parent)
        return _made(session, call, session.proceed(event), UNKNOWN_ORIGIN)
    comm = make_together(session, call, parent, _part(call, event, parent), event)
    return _made(session, call, comm, parent.next_origin())


def free(session: Session, call: Caller, event: Any) -> None:
    """Collective in name only: libraries do not synchronize, and programs rely on that."""
    known = communicator(event.comm)
    if known is not None:
        _finish_comparisons(session, call, known)
        session.matcher.before_free(known)
    session.handles.remove(event.comm)
    session.proceed(event)
    if known is not None:
        known.mark_freed()  # MPI may put off its own callback


def _finish_comparisons(session: Session, call: Caller, comm: Communicator) -> None:
    """Open MPI crashes if a communicator is freed under a nonblocking collective, such as ours."""
    advance = session.comparisons.advance
    if unsettled := [each for each in session.comparisons.open if each.comm is comm]:
        session.waiting.until(
            call, lambda: all(map(advance, unsettled)), lambda: [each.need() for each in unsettled]
        )


def _check_arguments(session: Session, call: Caller, event: Any) -> None:
    if call.method == "Split" and _is_below(0, event.color) and event.color != MPI.UNDEFINED:
        session.findings.add(invalid(call, "color", event.color, "0 or more, or MPI.UNDEFINED"))
    is_grid = call.method == "Create_cart" and isinstance(event.dims, Collection)
    if is_grid and any(_is_below(1, length) for length in event.dims):
        allowed = "lengths of 1 or more, which MPI.Compute_dims can choose"
        session.findings.add(invalid(call, "dims", event.dims, allowed))
    session.findings.raise_errors()


def _is_below(least: int, value: Any) -> bool:
    return isinstance(value, numbers.Integral) and int(value) < least


def _part(call: Caller, event: Any, parent: Communicator) -> Part:
    """The arguments on which the standard wants the ranks to agree."""
    name = "Dup" if call.method in ("Clone", "Dup_with_info") else call.method
    try:
        match name:
            case "Create_cart":
                dims, periods = _integers(event.dims), event.periods
                periods = periods if isinstance(periods, Iterable) else [periods] * len(dims)
                shape = ("dims", dims), ("periods", tuple(map(bool, periods)))
                return Part(name, (*shape, ("reorder", bool(event.reorder))))
            case "Create_graph":
                graph = ("index", _integers(event.index)), ("edges", _integers(event.edges))
                return Part(name, (*graph, ("reorder", bool(event.reorder))))
            case "Create_dist_graph_adjacent":
                return Part(
                    name,
                    destinations=tuple(parent.peers[rank] for rank in event.destinations or ()),
                    sources=tuple(parent.peers[rank] for rank in event.sources or ()),
                )
            case "Sub":
                return Part(name, (("remain_dims", tuple(map(bool, event.remain_dims))),))
            case "Merge":
                return Part(name, (("high", bool(event.high)),), parent.local)
            case "Create":
                group = world_ranks(event.group)
                is_mine = call.rank in group and set(group) <= set(parent.local)
                return Part(name, (("group", group),), group if is_mine else (call.rank,))
    except (TypeError, ValueError, IndexError):  # mpi4py will say what is wrong
        pass
    return Part(name)


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, values))


def _meet_group(session: Session, call: Caller, event: Any, parent: Communicator) -> None:
    group = world_ranks(event.group)
    if call.rank in group and isinstance(event.tag, int) and event.tag >= 0:
        key = hash((parent.key, group, event.tag))
        rendezvous(session, call, key, group, f"{parent.name}, with this group and tag {event.tag}")


def _meet_other_group(session: Session, call: Caller, event: Any, local: Communicator) -> None:
    """The leaders meet on their own, while the rest of each group waits for its leader."""
    leader = event.local_leader
    part = Part(call.method, (("local_leader", str(leader)),))
    compare(session, call, local, part)
    bridge = communicator(event.peer_comm) if leader == local.rank else None
    envelope = bridge and bridge.envelope(event.remote_leader, event.tag, wildcards=False)
    if bridge and envelope and envelope[1] is not None:
        leaders = tuple(sorted({call.rank, envelope[1]}))
        key = hash((bridge.key, leaders, envelope[2]))
        rendezvous(session, call, key, leaders, f"{bridge.name}, with tag {event.tag}")
    compare(session, call, local, part)


def _start_dup(session: Session, call: Caller, event: calls.Call, parent: Communicator) -> Any:
    operation, origin = Operation(call), parent.next_origin()
    operation.is_collective = True
    operation.comparison = compare(session, call, parent, Part("Idup"), blocks=False)
    child, request = event.proceed()
    operation.on_completion = lambda: _made(session, call, child, origin, may_block=False)
    session.tracker.start(operation, lambda: request)
    session.copies[operation] = child
    return child, request


def refuse_unfinished_copy(session: Session, call: Caller, event: calls.Call) -> None:
    """MPI may crash on it, even if we only ask what it is."""
    for operation, child in list(session.copies.items()):
        is_pending = operation in session.in_flight.operations and not operation.completed_unseen()
        if operation.was_seen_complete or not is_pending:
            del session.copies[operation]
        elif any(isinstance(each, MPI.Comm) and each == child for each in event.args):
            session.findings.add(copy_used_early(call, operation.call))
            session.findings.raise_errors()


def _made(
    session: Session, call: Caller, comm: MPI.Comm, origin: int, may_block: bool = True
) -> MPI.Comm:
    if comm:
        session.handles.add(comm, call, session.progress.fixture)
        known = adopt(comm, origin, f"the communicator from {call.method} at {place_of(call)}")
        if known and known.is_inter and may_block and not is_ignored("collective-mismatch"):
            known.whole = session.waiting.unlocked(MPI.Intercomm(comm).Merge)
    return comm


HANDLERS: dict[Any, Any] = {
    calls.NewCommCall: make,
    calls.method(MPI.Comm, "Free"): free,
    calls.method(MPI.Comm, "Disconnect"): free,
}
