"""One test's sanitizer on one rank: it keeps the model, and asks the rules about each change."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence

from mpi4py import MPI

from pytest_hpcinvariants.findings import Finding, InvariantError, is_ignored
from pytest_hpcinvariants.frames import is_stdlib_file
from pytest_hpcinvariants.sanitizer.peers import comparisons as meetings
from pytest_hpcinvariants.sanitizer.peers.channel import Channel
from pytest_hpcinvariants.sanitizer.peers.matching import Matcher, Receive
from pytest_hpcinvariants.sanitizer.peers.waiting import Waiting
from pytest_hpcinvariants.sanitizer.rules import buffers, collectives, messages
from pytest_hpcinvariants.sanitizer.state import watches
from pytest_hpcinvariants.sanitizer.state.communicators import Communicator, communicator
from pytest_hpcinvariants.sanitizer.state.operations import InFlight, Operation
from pytest_hpcinvariants.sanitizer.state.records import Call, Collective, Sent
from pytest_hpcinvariants.sanitizer.state.regions import Region
from pytest_hpcinvariants.sanitizer.state.windows import Epoch


class Session:
    """Collective to make. Hold `lock` to use it, but never while blocked."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.channel = Channel()
        self.rank = self.channel.comm.rank
        for predefined in (MPI.COMM_WORLD, MPI.COMM_SELF):
            communicator(predefined)
        self.in_flight = InFlight()
        self.matcher = Matcher(self.channel, self._on_pair)
        self.meetings = meetings.Meetings()
        self.waiting = Waiting(self)
        self.freed_keys: set[int] = set()
        #: By window handle.
        self.epochs: dict[int, Epoch] = {}
        #: By the id of a message that a matching probe returned.
        self.matched: dict[int, tuple[MPI.Message, Receive]] = {}
        #: By type and handle: what is still to be freed, where it was made, and its `owner` then.
        self.made: dict[tuple[type, int], tuple[object, Call, object]] = {}
        #: By sender and serial: notes whose message was gone when its communicator was freed.
        self.taken: set[tuple[int, int]] = set()
        #: Each rank that has ended: the meetings it entered and left, or None if it failed.
        self.ended: dict[int, tuple[dict[int, int], list[tuple[int, int]]] | None] = {}
        self.channel.listen("ended", self.ended.__setitem__)
        #: The fixture of wider scope that is being set up.
        self.owner: object = None
        self.calls_made = 0
        self.has_failed = False
        self.is_closed = False
        #: Found, and not yet raised.
        self.findings: list[Finding] = []
        self._raised_in_threads: list[InvariantError] = []

    def comm(self, comm: MPI.Comm) -> Communicator | None:
        with self.lock:
            return communicator(comm)

    def found(self, finding: Finding | None) -> None:
        if finding is not None and not is_ignored(finding.rule) and finding not in self.findings:
            self.findings.append(finding)

    def raise_findings(self) -> None:
        with self.lock:
            findings, self.findings = self.findings, []
        if findings:
            error = InvariantError(findings)
            if threading.current_thread() is not threading.main_thread():
                self._raised_in_threads.append(error)
            raise error

    def unreported(self) -> list[Finding]:
        """Those never raised, and those that only ended a thread, which does not fail a test."""
        lost = [
            finding
            for error in self._raised_in_threads
            if error.__traceback__
            and is_stdlib_file(error.__traceback__.tb_frame.f_code.co_filename)
            for finding in error.findings
        ]
        return self.findings + lost

    def look(self) -> None:
        """Call it before and after each of the user's calls."""
        if self.in_flight.operations:
            with self.lock:
                for operation in self.in_flight.look():
                    self.forget(operation)

    def admit(self, call: Call, regions: Sequence[Region], starts_now: bool = True) -> None:
        """Raise if the call must not be made with these buffers."""
        with self.lock:
            for index, region in enumerate(regions):
                for rule in buffers.OF_ONE_BUFFER:
                    if finding := rule(call, region):
                        self.found(finding)
                for other in regions[:index]:
                    self.found(buffers.aliased(call, other, region))
                for pending, operation in self.in_flight.clashes(region) if starts_now else ():
                    if not operation.completed_unseen():
                        self.found(buffers.overlap(call, region, operation.call, pending))
                        break
                    self.forget(operation)
        if self.findings:
            self.raise_findings()

    def watch(self, operation: Operation, poison: bool, contents: bytes | None = None) -> None:
        """Call it just before a nonblocking call. `contents` saves reading a send buffer again."""
        if is_ignored("buffer-in-flight"):
            return
        readable = [region for region in operation.regions if region.is_readable]
        operation.outgoing = [watches.Outgoing(r, contents) for r in readable if not r.writes]
        # What a wider fixture starts may complete when nobody is here to take the poison out.
        if poison and self.owner is None:
            for region in readable:
                if region.writes and region.nbytes <= watches.MAX_COPY_BYTES:
                    operation.incoming = watches.Incoming(region)

    def start(self, operation: Operation, launch: Callable[[], MPI.Request | None]) -> None:
        try:
            operation.request = launch()
        except BaseException:
            if operation.incoming is not None:
                operation.incoming.withdraw()
            if operation.envelope is not None:
                self.matcher.retract(operation.envelope, operation.serial)
            raise
        operation.owner = self.owner
        if operation.receive is not None:
            self.matcher.post(operation.receive)
        if operation.incoming is not None and operation.receive is not None:
            operation.incoming.look()
        self.in_flight.add(operation)

    def complete(
        self, operation: Operation, call: Call, status: MPI.Status | None, failed: bool = False
    ) -> None:
        """MPI is done with the operation's buffers. Its request may yet have to be freed."""
        receive, operation.receive = operation.receive, None
        operation.comm, operation.is_held = None, False
        is_void = status is None or (operation.was_cancelled and status.cancelled)
        changes = [(each.region, each.changed_at()) for each in operation.outgoing]
        if (incoming := operation.incoming) is not None and failed:
            incoming.withdraw()
        elif incoming is not None:
            received = incoming.region.nbytes
            if receive is not None:
                received = 0 if is_void or status is None else status.count
            changes.append((incoming.region, incoming.finish(received)))
        for region, position in changes:
            if position is not None:
                self.found(buffers.changed_in_flight(operation.call, call, region, position))
        if receive is not None and (is_void or status is None):
            self.matcher.withdraw(receive, may_have_matched=failed)
        elif receive is not None and status is not None:
            written = operation.regions[-1] if operation.regions else None
            self.received(receive, status, written, failed)
        elif operation.envelope is not None and operation.was_cancelled and is_void:
            self.matcher.retract(operation.envelope, operation.serial)
        operation.envelope = None
        self.in_flight.release_buffers(operation)

    def received(
        self, receive: Receive, status: MPI.Status, region: Region | None, failed: bool
    ) -> None:
        if not (0 <= status.source < receive.comm.size and status.tag >= 0):
            self.matcher.withdraw(receive, may_have_matched=True)
            return
        if not failed:
            receive.nbytes, receive.head = status.count, region.head() if region else b""
        self.matcher.complete(receive, status.source, status.tag)

    def forget(self, operation: Operation) -> None:
        """We will not see it complete, or did not."""
        if operation not in self.in_flight.operations:
            return
        operation.let_go()
        if operation.incoming is not None:
            operation.incoming.withdraw()
        if operation.receive is not None:
            self.matcher.withdraw(operation.receive, may_have_matched=True)
        self.in_flight.remove(operation)

    def meet(self, comm: Communicator, part: Collective, blocks: bool) -> meetings.Meeting | None:
        """Compare a collective call with the other ranks': now if it blocks, otherwise later."""
        if comm.size == 1:
            self.found(collectives.mismatch([part], comm.name))
        if comm.size == 1 or is_ignored("collective-mismatch"):
            self.raise_findings()
            return None
        with self.lock:
            meeting = self.meetings.enter(comm, part._replace(after_failure=self.has_failed))
            if not blocks or is_ignored("deadlock"):
                self.meetings.open.append(meeting)
                return meeting
        try:
            self.waiting.until(part.call, meeting.request.Test, lambda: [meeting.need()])
        except BaseException:
            self.meetings.abandoned.append(meeting)
            raise
        with self.lock:
            self.judge_meetings([meeting])
        self.raise_findings()
        return None

    def judge_meetings(self, complete: Iterable[meetings.Meeting] = ()) -> None:
        for meeting in (*self.meetings.take_complete(), *complete):
            self.found(_verdict(meeting.minutes(), meeting.comm.size, meeting.comm.name))

    def _on_pair(self, note: Sent, receive: Receive, is_certain: bool) -> None:
        self.found(self.waiting.released.pop((note.call.rank, note.serial), None))
        sent, wanted = note.payload, receive.payload
        if is_certain and sent is not None and wanted is not None and sent != wanted:
            for rule in messages.OF_ONE_MESSAGE:
                self.found(rule(note.call, sent, receive.call, wanted))


@functools.lru_cache(maxsize=64)
def _verdict(minutes: bytes, size: int, comm_name: str) -> Finding | None:
    """A solver makes the same few collective calls over and over."""
    return collectives.mismatch(meetings.decode(minutes, size), comm_name)
