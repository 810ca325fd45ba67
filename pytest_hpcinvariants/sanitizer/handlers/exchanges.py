"""The calls that send and receive at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.handlers import receives, sends
from pytest_hpcinvariants.sanitizer.handlers.completion import abandon, wait_for_own
from pytest_hpcinvariants.sanitizer.handlers.table import Real, Table
from pytest_hpcinvariants.sanitizer.session import Session
from pytest_hpcinvariants.sanitizer.state import regions
from pytest_hpcinvariants.sanitizer.state.records import Call

TABLE = Table()


@TABLE.handles(MPI.Comm, "Sendrecv", "Isendrecv")
def exchange(
    session: Session,
    call: Call,
    real: Real,
    comm: MPI.Comm,
    sendbuf: Any,
    dest: Any,
    sendtag: Any = 0,
    recvbuf: Any = None,
    source: Any = MPI.ANY_SOURCE,
    recvtag: Any = MPI.ANY_TAG,
    *status: Any,
    **named: Any,
) -> Any:
    message = sends.prepare(session, comm, sendbuf, dest, sendtag, pickled=False)
    wanted = receives.prepare(session, comm, recvbuf, source, recvtag, pickled=False)
    both = [region for half in (message, wanted) if half for region in half.regions]
    session.admit(call, both)

    def unchanged() -> Any:
        if wanted is not None:
            session.matcher.lose_track(wanted.envelope)
        return real(comm, sendbuf, dest, sendtag, recvbuf, source, recvtag, *status, **named)

    if call.method == "Isendrecv":
        return _start_exchange(session, call, message, both, unchanged)
    if not _is_ours(message, dest, wanted, source):
        return unchanged()
    return _exchange(
        session, call, comm, message, wanted, recvbuf, source, recvtag, *status, **named
    )


@TABLE.handles(MPI.Comm, "Sendrecv_replace", "Isendrecv_replace")
def exchange_in_place(
    session: Session,
    call: Call,
    real: Real,
    comm: MPI.Comm,
    buf: Any,
    dest: Any,
    sendtag: Any = 0,
    source: Any = MPI.ANY_SOURCE,
    recvtag: Any = MPI.ANY_TAG,
    *status: Any,
    **named: Any,
) -> Any:
    message = sends.prepare(session, comm, buf, dest, sendtag, pickled=False)
    wanted = receives.prepare(session, comm, buf, source, recvtag, pickled=False)
    used = wanted.regions if wanted else message.regions if message else []
    session.admit(call, used)

    def unchanged() -> Any:
        if wanted is not None:
            session.matcher.lose_track(wanted.envelope)
        return real(comm, buf, dest, sendtag, source, recvtag, *status, **named)

    if call.method == "Isendrecv_replace":
        return _start_exchange(session, call, message, used, unchanged)
    if not _is_ours(message, dest, wanted, source) or (message and not message.detach()):
        return unchanged()
    return _exchange(session, call, comm, message, wanted, buf, source, recvtag, *status, **named)


@TABLE.handles(MPI.Comm, "sendrecv")
def exchange_objects(
    session: Session,
    call: Call,
    real: Real,
    comm: MPI.Comm,
    sendobj: Any,
    dest: Any,
    sendtag: Any = 0,
    recvbuf: Any = None,
    source: Any = MPI.ANY_SOURCE,
    recvtag: Any = MPI.ANY_TAG,
    status: MPI.Status | None = None,
) -> Any:
    message = sends.prepare(session, comm, sendobj, dest, sendtag, pickled=True)
    if message is None and (dest != MPI.PROC_NULL or session.comm(comm) is None):
        return real(comm, sendobj, dest, sendtag, recvbuf, source, recvtag, status)
    sending = [message.start(session, call, "send", watched=False)] if message else []
    try:
        result = receives.receive_object(
            session, call, MPI.Comm.recv, comm, recvbuf, source, recvtag, status
        )
    except BaseException:
        abandon(session, sending)
        raise
    wait_for_own(session, call, sending)
    return result


def _is_ours(
    message: sends.Send | None, dest: Any, wanted: receives.Wanted | None, source: Any
) -> bool:
    """Whether we understand both halves, and at least one does something."""
    halves = [(message, dest), (wanted, source)]
    is_understood = (half.regions if half else peer == MPI.PROC_NULL for half, peer in halves)
    return bool(message or wanted) and all(is_understood)


def _exchange(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    message: sends.Send | None,
    wanted: receives.Wanted | None,
    buf: Any,
    source: Any,
    tag: Any,
    status: MPI.Status | None = None,
) -> None:
    operations = [message.start(session, call, "send", watched=False)] if message else []
    try:
        if wanted is None:
            MPI.Comm.Recv(comm, buf, source, tag, status)
        else:
            operations.append(
                wanted.launch(
                    session,
                    call,
                    lambda: MPI.Comm.Irecv(comm, wanted.buf, source, tag),
                    watched=False,
                )
            )
    except BaseException:
        abandon(session, operations)
        raise
    wait_for_own(session, call, operations, status)


def _start_exchange(
    session: Session,
    call: Call,
    message: sends.Send | None,
    used: list[regions.Region],
    launch: Callable[[], MPI.Request],
) -> MPI.Request | None:
    """MPI libraries disagree on the status of `Isendrecv`, so its receive is not followed."""
    if message is None:
        return launch()
    message.regions = used
    operation = message.launch(session, call, launch, watched=True)
    operation.comm = None
    return operation.request
