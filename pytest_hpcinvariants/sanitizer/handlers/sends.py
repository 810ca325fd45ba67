"""Sends, of buffers and of pickled objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.handlers.completion import make_persistent, wait_for_own
from pytest_hpcinvariants.sanitizer.handlers.table import Real, Table
from pytest_hpcinvariants.sanitizer.peers.matching import envelope_of
from pytest_hpcinvariants.sanitizer.session import Session
from pytest_hpcinvariants.sanitizer.state import regions
from pytest_hpcinvariants.sanitizer.state.communicators import Communicator
from pytest_hpcinvariants.sanitizer.state.operations import Operation
from pytest_hpcinvariants.sanitizer.state.records import PICKLE, Call, Envelope, Payload

TABLE = Table()

# No MPI that we know of buffers more than this, so longer sends need no holding.
_MAX_HELD_BYTES = 64 << 10
_NONBLOCKING = {"send": "Isend", "ssend": "Issend", "bsend": "Ibsend", "rsend": "Irsend"}


class Send:
    """A message that is ready to be sent."""

    def __init__(self, comm: Communicator, envelope: Envelope, buf: Any) -> None:
        self.comm, self.envelope, self.buf = comm, envelope, buf
        self.region = regions.simple(buf, writes=False)
        self.regions = [self.region] if self.region else []
        self.payload = regions.payload_of(self.region)
        self._copy: bytes | None = None

    @classmethod
    def of_object(cls, comm: Communicator, envelope: Envelope, obj: object) -> Send:
        data = MPI.pickle.dumps(obj)
        send = cls(comm, envelope, data)
        send.region, send.regions = None, []
        send.payload, send._copy = Payload(PICKLE, 1, len(data)), data
        return send

    def detach(self) -> bool:
        """Send from a copy, if one can be made."""
        region = self.region
        if region is not None and region.nbytes > regions.MAX_COUNT:
            return False
        if self._copy is None and region is not None and (region.is_readable or not region.nbytes):
            if region.types.is_predefined:
                self._copy = region.read() if region.nbytes else b""
                self.buf = [self._copy, MPI.PACKED]
            elif region.types.extent > 0:
                # MPI's own Pack also refuses a datatype that is not committed.
                items = region.types.extent * region.payload.items()
                packed = bytearray(region.nbytes)
                source = MPI.buffer.fromaddress(region.address, items)
                region.datatype.Pack(source, packed, 0, MPI.COMM_SELF)  # type: ignore[union-attr]
                self._copy, self.buf = bytes(packed), [packed, MPI.PACKED]
        return self._copy is not None

    def start(self, session: Session, call: Call, mode: str, watched: bool) -> Operation:
        """`mode` is a key of `_NONBLOCKING`."""
        is_small = self.payload is not None and self.payload.nbytes() <= _MAX_HELD_BYTES
        with session.lock:
            is_held = mode == "send" and is_small and session.waiting.holds_sends()
        is_held = is_held and self.detach()
        method = getattr(self.comm.comm, "Issend" if is_held else _NONBLOCKING[mode])
        _, peer, tag = self.envelope
        dest = self.comm.rank_of[peer]
        operation = self.launch(session, call, lambda: method(self.buf, dest, tag), watched)
        operation.is_held = is_held
        return operation

    def launch(
        self, session: Session, call: Call, launch: Callable[[], MPI.Request], watched: bool
    ) -> Operation:
        operation = Operation(call, self.regions)
        operation.comm, operation.envelope = self.comm, self.envelope
        head = self.region.head() if self.region else b""
        # Under one lock, so that threads' notes and messages go in the same order.
        with session.lock:
            if watched:
                session.watch(operation, poison=False, contents=self._copy)
            operation.serial = session.matcher.announce(
                call, self.comm, self.envelope, self.payload, head, session.owner is not None
            )
            session.start(operation, launch)
        return operation


def prepare(
    session: Session, comm: MPI.Comm, what: Any, dest: Any, tag: Any, pickled: bool
) -> Send | None:
    known = session.comm(comm)
    envelope = envelope_of(known, dest, tag, wildcards=False) if known else None
    if known is None or envelope is None:
        return None
    return Send.of_object(known, envelope, what) if pickled else Send(known, envelope, what)


@TABLE.handles(MPI.Comm, "Send", "Ssend", "Bsend", "Rsend", "Isend", "Issend", "Ibsend", "Irsend")
def send(
    session: Session, call: Call, real: Real, comm: MPI.Comm, buf: Any, dest: Any, tag: Any = 0
) -> Any:
    message = prepare(session, comm, buf, dest, tag, pickled=call.method.islower())
    if message is None:
        return real(comm, buf, dest, tag)
    session.admit(call, message.regions)
    mode = call.method.lower()
    if mode not in _NONBLOCKING:
        return message.start(session, call, mode.removeprefix("i"), watched=True).request
    wait_for_own(session, call, [message.start(session, call, mode, watched=False)])
    return None


@TABLE.handles(MPI.Comm, "send", "ssend", "bsend", "isend", "issend", "ibsend")
def send_object(
    session: Session, call: Call, real: Real, comm: MPI.Comm, obj: Any, dest: Any, tag: Any = 0
) -> Any:
    return send(session, call, real, comm, obj, dest, tag)


@TABLE.handles(MPI.Comm, "Send_init", "Ssend_init", "Bsend_init", "Rsend_init")
def send_init(
    session: Session, call: Call, real: Real, comm: MPI.Comm, buf: Any, dest: Any, tag: Any = 0
) -> Any:
    message = prepare(session, comm, buf, dest, tag, pickled=False)
    if message is None:
        return real(comm, buf, dest, tag)

    def start(session: Session, call: Call, launch: Callable[[], MPI.Request]) -> None:
        message.launch(session, call, launch, watched=True)

    return make_persistent(
        session, call, message.regions, lambda: real(comm, buf, dest, tag), start
    )
