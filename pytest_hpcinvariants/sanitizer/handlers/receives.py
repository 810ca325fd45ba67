"""Receives and probes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.handlers.completion import make_persistent, wait_for_own
from pytest_hpcinvariants.sanitizer.handlers.table import Real, Table
from pytest_hpcinvariants.sanitizer.peers.matching import Receive, envelope_of
from pytest_hpcinvariants.sanitizer.session import Session
from pytest_hpcinvariants.sanitizer.state import regions
from pytest_hpcinvariants.sanitizer.state.communicators import Communicator
from pytest_hpcinvariants.sanitizer.state.operations import Operation
from pytest_hpcinvariants.sanitizer.state.records import PICKLE, Call, Envelope, Need, Payload

TABLE = Table()

_AN_OBJECT = Payload(PICKLE, 1, 1)


class Wanted:
    """A receive that is ready to be posted."""

    def __init__(self, comm: Communicator, envelope: Envelope, buf: Any, pickled: bool) -> None:
        self.comm, self.envelope = comm, envelope
        region = None if pickled else regions.simple(buf, writes=True)
        self.regions = [region] if region else []
        self.payload = _AN_OBJECT if pickled else regions.payload_of(region)
        #: What to give MPI. MPICH aborts on a message that ends in the middle of an element,
        #: before we could say why.
        self.buf = (region.as_bytes() if region else None) or buf

    def launch(
        self, session: Session, call: Call, launch: Callable[[], MPI.Request], watched: bool = True
    ) -> Operation:
        operation = Operation(call, self.regions)
        operation.comm = self.comm
        operation.receive = Receive(call, self.comm, self.envelope, self.payload)
        with session.lock:
            if watched:
                session.watch(operation, poison=True)
            session.start(operation, launch)
        return operation


def prepare(
    session: Session, comm: MPI.Comm, buf: Any, source: Any, tag: Any, pickled: bool
) -> Wanted | None:
    known = session.comm(comm)
    envelope = known and envelope_of(known, source, tag, wildcards=True)
    return Wanted(known, envelope, buf, pickled) if known and envelope else None


@TABLE.handles(MPI.Comm, "Recv")
def receive(
    session: Session,
    call: Call,
    real: Real,
    comm: MPI.Comm,
    buf: Any,
    source: Any = MPI.ANY_SOURCE,
    tag: Any = MPI.ANY_TAG,
    status: MPI.Status | None = None,
) -> Any:
    wanted = prepare(session, comm, buf, source, tag, pickled=False)
    if wanted is None:
        return real(comm, buf, source, tag, status)
    session.admit(call, wanted.regions)
    operation = wanted.launch(
        session, call, lambda: MPI.Comm.Irecv(comm, wanted.buf, source, tag), watched=False
    )
    wait_for_own(session, call, [operation], status)
    return None


@TABLE.handles(MPI.Comm, "recv")
def receive_object(
    session: Session,
    call: Call,
    real: Real,
    comm: MPI.Comm,
    buf: Any = None,
    source: Any = MPI.ANY_SOURCE,
    tag: Any = MPI.ANY_TAG,
    status: MPI.Status | None = None,
) -> Any:
    wanted = prepare(session, comm, buf, source, tag, pickled=True)
    if wanted is None:
        return real(comm, buf, source, tag, status)
    status = MPI.Status() if status is None else status
    if buf is not None:
        # Deprecated. With no matching probe, another thread may take the message first.
        _await(session, call, wanted, lambda: MPI.Comm.Iprobe(comm, source, tag, status))
        matched = _match(session, call, wanted.comm, status)
        return _take(session, matched, None, status, lambda: real(comm, buf, source, tag, status))
    message = _await(
        session,
        call,
        wanted,
        lambda: _try_match(session, call, wanted.comm, MPI.Message.iprobe, source, tag, status),
    )
    return receive_matched_object(session, call, MPI.Message.recv, message, status)


@TABLE.handles(MPI.Comm, "Irecv", "irecv")
def start_receive(
    session: Session,
    call: Call,
    real: Real,
    comm: MPI.Comm,
    buf: Any = None,
    source: Any = MPI.ANY_SOURCE,
    tag: Any = MPI.ANY_TAG,
) -> Any:
    wanted = prepare(session, comm, buf, source, tag, pickled=call.method.islower())
    if wanted is None:
        return real(comm, buf, source, tag)
    session.admit(call, wanted.regions)
    return wanted.launch(session, call, lambda: real(comm, wanted.buf, source, tag)).request


@TABLE.handles(MPI.Comm, "Recv_init")
def receive_init(
    session: Session,
    call: Call,
    real: Real,
    comm: MPI.Comm,
    buf: Any,
    source: Any = MPI.ANY_SOURCE,
    tag: Any = MPI.ANY_TAG,
) -> Any:
    wanted = prepare(session, comm, buf, source, tag, pickled=False)
    if wanted is None:
        return real(comm, buf, source, tag)
    return make_persistent(
        session, call, wanted.regions, lambda: real(comm, wanted.buf, source, tag), wanted.launch
    )


@TABLE.handles(MPI.Comm, "Probe", "probe")
def probe(
    session: Session,
    call: Call,
    real: Real,
    comm: MPI.Comm,
    source: Any = MPI.ANY_SOURCE,
    tag: Any = MPI.ANY_TAG,
    status: MPI.Status | None = None,
) -> Any:
    wanted = prepare(session, comm, None, source, tag, pickled=True)
    if wanted is None:
        return real(comm, source, tag, status)
    return _await(session, call, wanted, lambda: MPI.Comm.Iprobe(comm, source, tag, status))


@TABLE.handles(MPI.Message, "Probe", "probe", "Iprobe", "iprobe")
def probe_of_class(
    session: Session,
    call: Call,
    real: Real,
    cls: type[MPI.Message],
    comm: MPI.Comm,
    source: Any = MPI.ANY_SOURCE,
    tag: Any = MPI.ANY_TAG,
    status: MPI.Status | None = None,
) -> Any:
    wanted = prepare(session, comm, None, source, tag, pickled=True)
    if wanted is None:
        return real(cls, comm, source, tag, status)
    method = cls.iprobe if call.method.islower() else cls.Iprobe
    found = MPI.Status() if status is None else status

    def attempt() -> MPI.Message | None:
        return _try_match(session, call, wanted.comm, method, source, tag, found)

    return attempt() if call.method[0] in "Ii" else _await(session, call, wanted, attempt)


@TABLE.handles(MPI.Comm, "Mprobe", "mprobe", "Improbe", "improbe")
def matching_probe(
    session: Session, call: Call, real: Real, comm: MPI.Comm, *args: Any, **kwargs: Any
) -> Any:
    def unchanged(cls: type, *arguments: Any) -> Any:
        return real(*arguments)

    return probe_of_class(session, call, unchanged, MPI.Message, comm, *args, **kwargs)


@TABLE.handles(MPI.Message, "Recv")
def receive_matched(
    session: Session,
    call: Call,
    real: Real,
    message: MPI.Message,
    buf: Any,
    status: MPI.Status | None = None,
) -> Any:
    if id(message) not in session.matched:
        return real(message, buf, status)
    _, matched = session.matched[id(message)]
    wanted = Wanted(matched.comm, matched.envelope, buf, pickled=False)
    session.admit(call, wanted.regions)
    del session.matched[id(message)]
    matched.call, matched.payload, region = call, wanted.payload, next(iter(wanted.regions), None)
    status = MPI.Status() if status is None else status
    return _take(session, matched, region, status, lambda: real(message, wanted.buf, status))


@TABLE.handles(MPI.Message, "recv")
def receive_matched_object(
    session: Session, call: Call, real: Real, message: MPI.Message, status: MPI.Status | None = None
) -> Any:
    if id(message) not in session.matched:
        return real(message, status)
    _, matched = session.matched.pop(id(message))
    matched.call = call
    status = MPI.Status() if status is None else status
    return _take(session, matched, None, status, lambda: real(message, status))


@TABLE.handles(MPI.Message, "Irecv", "irecv")
def start_matched(
    session: Session, call: Call, real: Real, message: MPI.Message, *args: Any, **kwargs: Any
) -> Any:
    if id(message) not in session.matched:
        return real(message, *args, **kwargs)
    _, matched = session.matched[id(message)]
    buf = args[0] if args else kwargs.get("buf")
    wanted = Wanted(matched.comm, matched.envelope, buf, pickled=call.method.islower())
    session.admit(call, wanted.regions)
    operation = Operation(call, wanted.regions)
    if wanted.regions:
        args, kwargs = (wanted.buf,), {}
    with session.lock:
        session.watch(operation, poison=True)
        session.start(operation, lambda: real(message, *args, **kwargs))
        # It has had its place among the receives since the probe.
        matched.call, matched.payload, operation.receive = call, wanted.payload, matched
        del session.matched[id(message)]
    return operation.request


def _await(session: Session, call: Call, wanted: Wanted, attempt: Callable[[], Any]) -> Any:
    """Repeat a nonblocking probe until it finds something."""
    results = []

    def poll() -> bool:
        if result := attempt():
            results.append(result)
        return bool(results)

    need = Need("receive", call, wanted.comm.name, wanted.envelope, wanted.comm.members)
    session.waiting.until(call, poll, lambda: [need])
    return results[0]


def _try_match(
    session: Session,
    call: Call,
    comm: Communicator,
    method: Real,
    source: Any,
    tag: Any,
    status: MPI.Status,
) -> MPI.Message | None:
    with session.lock:
        message: MPI.Message | None = method(comm.comm, source, tag, status)
        if message is not None:
            session.matched[id(message)] = (message, _match(session, call, comm, status))
    return message


def _match(session: Session, call: Call, comm: Communicator, status: MPI.Status) -> Receive:
    matched = Receive(call, comm, (comm.key, comm.members[status.source], status.tag), _AN_OBJECT)
    with session.lock:
        session.matcher.post(matched)
    return matched


def _take(
    session: Session,
    matched: Receive,
    region: regions.Region | None,
    status: MPI.Status,
    real: Callable[[], Any],
) -> Any:
    failed = True
    try:
        result = real()
        failed = False
        return result
    finally:
        with session.lock:
            session.received(matched, status, region, failed)
