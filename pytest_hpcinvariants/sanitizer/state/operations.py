"""The operations that this rank has started and not yet completed."""

from __future__ import annotations

import bisect
import collections
import itertools
import threading
from collections.abc import Callable, Sequence

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.peers.channel import keep_until_done
from pytest_hpcinvariants.sanitizer.peers.comparisons import Meeting
from pytest_hpcinvariants.sanitizer.peers.matching import Receive
from pytest_hpcinvariants.sanitizer.state.communicators import Communicator
from pytest_hpcinvariants.sanitizer.state.raw import handle_of, overwrite
from pytest_hpcinvariants.sanitizer.state.records import Call, Envelope, Need
from pytest_hpcinvariants.sanitizer.state.regions import Region
from pytest_hpcinvariants.sanitizer.state.watches import Incoming, Outgoing

_FIRST_SEARCH = 64
_MAX_LOOKED_AT = 16
_MAX_LOOKED_AT_BYTES = 256 << 10


class Operation:
    #: The user's own object, or ours for a blocking call. One-sided calls may have none.
    request: MPI.Request | None = None
    comm: Communicator | None = None
    #: Of a send: where it goes, and the serial of its note.
    envelope: Envelope | None = None
    serial = 0
    #: A send that we made synchronous, from a copy, and that we may yet let go.
    is_held = False
    receive: Receive | None = None
    meeting: Meeting | None = None
    outgoing: Sequence[Outgoing] = ()
    incoming: Incoming | None = None
    on_completion: Callable[[], object] | None = None
    was_waited_for = False
    was_cancelled = False
    #: The fixture of wider scope that started it.
    owner: object = None
    handle = 0

    def __init__(self, call: Call, regions: Sequence[Region] = ()) -> None:
        self.call, self.regions = call, regions
        self.thread = threading.current_thread()

    def is_ready(self) -> bool:
        try:
            return self.request is None or self.request.Get_status()
        except MPI.Exception:
            return True

    def completed_unseen(self) -> bool:
        """As by C, or by a method that was looked up before the test."""
        return self.request is not None and not self.request

    def need(self) -> Need | None:
        """What another rank must do first. None if nothing that we know of."""
        if self.meeting is not None:
            return None if self.meeting.request.Get_status() else self.meeting.need()
        if self.comm is None or self.was_cancelled:
            return None
        # MPICH's Get_status completes a persistent request, whose wait then gets no status.
        if not isinstance(self.request, MPI.Prequest) and self.is_ready():
            return None
        name, members = self.comm.name, self.comm.members
        if self.receive is not None:
            return Need("receive", self.call, name, self.receive.envelope, members)
        assert self.envelope is not None
        held = self.serial if self.is_held else None
        return Need("send", self.call, name, self.envelope, members, held)

    def let_go(self) -> None:
        """Make a held send look complete, as if MPI had buffered it."""
        if self.is_held and self.request:
            keep_until_done(MPI.Request(self.request))  # the copy shares the memory sent
            overwrite(self.request, MPI.COMM_SELF.Isend(b"", MPI.PROC_NULL))
        self.is_held = False


class InFlight:
    def __init__(self) -> None:
        self.operations: dict[Operation, None] = {}
        self._by_object: dict[int, Operation] = {}
        self._by_handle: dict[int, dict[Operation, None]] = collections.defaultdict(dict)
        self._incoming: dict[Operation, Incoming] = {}
        self._readers, self._writers = _ByAddress(), _ByAddress()
        self._next_search = _FIRST_SEARCH

    def add(self, operation: Operation) -> None:
        self.operations[operation] = None
        if operation.request is not None:
            operation.handle = handle_of(operation.request)
            self._by_object[id(operation.request)] = operation
            self._by_handle[operation.handle][operation] = None
        for region in operation.regions:
            (self._writers if region.writes else self._readers).add(region, operation)
        if operation.incoming and operation.incoming.region.nbytes <= _MAX_LOOKED_AT_BYTES:
            self._incoming[operation] = operation.incoming

    def release_buffers(self, operation: Operation) -> None:
        for region in operation.regions:
            (self._writers if region.writes else self._readers).remove(region, operation)
        self._incoming.pop(operation, None)
        operation.regions, operation.outgoing, operation.incoming = (), (), None

    def remove(self, operation: Operation) -> None:
        self.release_buffers(operation)
        del self.operations[operation]
        if operation.request is not None:
            self._by_object.pop(id(operation.request), None)
            del self._by_handle[operation.handle][operation]
            if not self._by_handle[operation.handle]:
                del self._by_handle[operation.handle]

    def find(self, request: object) -> Operation | None:
        """Handles alone will not do: MPI gives one handle to all that completed at once."""
        operation = self._by_object.get(id(request))
        if operation is None and isinstance(request, MPI.Request) and request:
            copied = self._by_handle.get(handle_of(request), ())
            operation = next((each for each in copied if each.request == request), None)
            if operation is not None:
                del self._by_object[id(operation.request)]
                operation.request, self._by_object[id(request)] = request, operation
        return operation

    def clashes(self, region: Region) -> list[tuple[Region, Operation]]:
        """The pending buffers that share bytes with this one, where either is written."""
        found = self._writers.overlapping(region)
        return found + self._readers.overlapping(region) if region.writes else found

    def look(self) -> list[Operation]:
        """Look at pending receive buffers while that is cheap. Gives some unseen completions."""
        if len(self.operations) > self._next_search:
            return self.unseen_completions()
        if len(self._incoming) <= _MAX_LOOKED_AT:
            for operation, incoming in self._incoming.items():
                if operation.completed_unseen():
                    return self.unseen_completions()
                incoming.look()
        return []

    def unseen_completions(self) -> list[Operation]:
        unseen = [each for each in self.operations if each.completed_unseen()]
        self._next_search = max(_FIRST_SEARCH, 2 * (len(self.operations) - len(unseen)))
        return unseen


class _ByAddress:
    def __init__(self) -> None:
        self._entries: list[tuple[int, int, Region, Operation]] = []
        self._serials = itertools.count()
        self._serial_of: dict[tuple[Region, Operation], int] = {}
        self._longest = 0

    def add(self, region: Region, operation: Operation) -> None:
        serial = self._serial_of[region, operation] = next(self._serials)
        bisect.insort(self._entries, (region.low, serial, region, operation))
        self._longest = max(self._longest, region.high - region.low)

    def remove(self, region: Region, operation: Operation) -> None:
        serial = self._serial_of.pop((region, operation))
        del self._entries[bisect.bisect_left(self._entries, (region.low, serial))]
        if not self._entries:
            self._longest = 0

    def overlapping(self, region: Region) -> list[tuple[Region, Operation]]:
        entries = self._entries
        if not entries:
            return []
        first = bisect.bisect_left(entries, (region.low - self._longest + 1,))
        near = entries[first : bisect.bisect_left(entries, (region.high,))]
        return [(other, operation) for _, _, other, operation in near if region.overlaps(other)]
