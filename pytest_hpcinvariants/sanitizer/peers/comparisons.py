"""Before each collective call, its ranks tell each other what they are about to do.

That is an `Iallgather` on the same communicator. It is the same whatever the call, so it
completes even when the calls themselves would not match.
"""

from __future__ import annotations

import collections
import marshal

from pytest_hpcinvariants.sanitizer.state.communicators import Communicator
from pytest_hpcinvariants.sanitizer.state.records import Call, Collective, Need, Payload

_SLOT_BYTES = 640
_SLOT_BYTES_PER_RANK = 16
_MAX_PATH_BYTES = 400


class Meeting:
    def __init__(self, comm: Communicator, part: Collective, number: int) -> None:
        self.comm, self.call, self.number = comm, part.call, number
        self._slots = bytearray(comm.size * _slot_bytes(comm.size))
        self.request = comm.comm.Iallgather(_encode(part, comm.size), self._slots)

    def need(self) -> Need:
        envelope = (self.comm.key, None, self.number)
        return Need("collective", self.call, self.comm.name, envelope, self.comm.members)

    def minutes(self) -> bytes:
        """Once the request is complete: every rank's part, for `decode`."""
        return bytes(self._slots)


class Meetings:
    def __init__(self) -> None:
        #: How many collectives this rank has entered in this test, by communicator key.
        self.entered: collections.Counter[int] = collections.Counter()
        #: Those of nonblocking calls that are still to be judged.
        self.open: list[Meeting] = []
        #: Those that we left because of a deadlock.
        self.abandoned: list[Meeting] = []

    def enter(self, comm: Communicator, part: Collective) -> Meeting:
        self.entered[comm.key] += 1
        return Meeting(comm, part, self.entered[comm.key])

    def take_complete(self) -> list[Meeting]:
        if not self.open:
            return []
        complete = [meeting for meeting in self.open if meeting.request.Test()]
        self.open = [meeting for meeting in self.open if meeting.request]
        return complete

    def unfinished(self) -> list[Meeting]:
        return [each for each in (*self.open, *self.abandoned) if not each.request.Test()]


def decode(minutes: bytes, size: int) -> list[Collective]:
    parts = []
    for start in range(0, len(minutes), _slot_bytes(size)):
        slot = minutes[start : start + _slot_bytes(size)]
        call, name, root, op, *payloads, after_failure = marshal.loads(slot)
        sent, received = (each and Payload(*each) for each in payloads)
        parts.append(Collective(Call(*call), name, root, op, sent, received, after_failure))
    return parts


def _slot_bytes(size: int) -> int:
    return _SLOT_BYTES + _SLOT_BYTES_PER_RANK * size


def _encode(part: Collective, size: int) -> bytes:
    """What does not fit goes unchecked: first the types, and then the counts."""
    call, name, root, op, sent, received, after_failure = part
    data = marshal.dumps(
        (
            tuple(call),
            name,
            root,
            op,
            sent and tuple(sent),
            received and tuple(received),
            after_failure,
        )
    )
    if len(data) <= _slot_bytes(size):
        return data.ljust(_slot_bytes(size))
    if any(each and each.runs for each in (sent, received)):
        sent, received = (each and each._replace(runs=None) for each in (sent, received))
    else:
        sent = received = None
        path = call.file.encode(errors="replace")[-_MAX_PATH_BYTES:]
        call = call._replace(file=path.decode(errors="ignore"))
    return _encode(Collective(call, name, root, op, sent, received, after_failure), size)
