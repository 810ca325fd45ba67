"""Pairs each completed receive with the note that its sender sent ahead of the message.

Messages with one communicator, source and tag form a stream, and MPI gives them to receives
in the order in which those were posted. Calls from C can put a stream out of step, so a
pair is trusted only if its size and first bytes agree.
"""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.peers.channel import Channel
from pytest_hpcinvariants.sanitizer.state.communicators import Communicator
from pytest_hpcinvariants.sanitizer.state.records import (
    Call,
    Envelope,
    Payload,
    Sent,
    accepts,
    patterns_for,
)


class Receive:
    def __init__(
        self, call: Call, comm: Communicator, envelope: Envelope, payload: Payload | None
    ) -> None:
        self.call, self.comm, self.envelope, self.payload = call, comm, envelope, payload
        self.serial = 0
        #: What arrived. There is no size if MPI refused the message.
        self.nbytes: int | None = None
        self.head = b""


class _Stream:
    def __init__(self) -> None:
        self.notes: collections.deque[Sent] = collections.deque()
        self.receives: list[tuple[int, Receive]] = []
        self.alias: int | None = None
        self.in_step = True


class Matcher:
    def __init__(self, channel: Channel, on_pair: Callable[[Sent, Receive, bool], None]) -> None:
        """`on_pair` is also told whether the two certainly belong together."""
        self._channel = channel
        self._on_pair = on_pair
        self._serials = itertools.count()
        self._streams: dict[Envelope, _Stream] = collections.defaultdict(_Stream)
        self._posted: dict[Envelope, collections.OrderedDict[int, Receive]] = {}
        self._held_up: set[Envelope] = set()
        self._unfollowed: set[Envelope] = set()
        channel.listen("sent", self._on_note)
        channel.listen("unsent", self._on_retraction)

    def announce(
        self,
        call: Call,
        comm: Communicator,
        envelope: Envelope,
        payload: Payload | None,
        head: bytes,
        from_fixture: bool,
    ) -> int:
        """Send the note for a message, and give its serial."""
        serial, (key, peer, tag) = next(self._serials), envelope
        assert peer is not None
        plain = payload and tuple(payload)
        note = (tuple(call), serial, key, comm.alias, comm.name, tag, plain, head, from_fixture)
        self._channel.tell((peer,), "sent", note)
        return serial

    def retract(self, envelope: Envelope, serial: int) -> None:
        key, peer, tag = envelope
        assert peer is not None
        self._channel.tell((peer,), "unsent", (key, tag, serial))

    def post(self, receive: Receive) -> None:
        receive.serial = next(self._serials)
        if receive.envelope not in self._posted:
            self._posted[receive.envelope] = collections.OrderedDict()
        self._posted[receive.envelope][receive.serial] = receive

    def complete(self, receive: Receive, source: int, tag: int) -> None:
        """`source` is a rank of the receive's communicator."""
        envelope = (receive.comm.key, receive.comm.members[source], tag)
        heapq.heappush(self._streams[envelope].receives, (receive.serial, receive))
        self._held_up.add(envelope)
        if len(self._streams[envelope].notes) < len(self._streams[envelope].receives):
            self._channel.drain()
        self.withdraw(receive)
        if envelope in self._held_up:
            self._pair(envelope)

    def withdraw(self, receive: Receive, may_have_matched: bool = False) -> None:
        posted = self._posted[receive.envelope]
        was_first = next(iter(posted)) == receive.serial
        del posted[receive.serial]
        if not posted:
            del self._posted[receive.envelope]
        if may_have_matched:
            self.lose_track(receive.envelope)
        if was_first and None in receive.envelope:
            for envelope in [each for each in self._held_up if accepts(receive.envelope, each)]:
                self._pair(envelope)
        elif receive.envelope in self._held_up:
            self._pair(receive.envelope)

    def lose_track(self, pattern: Envelope) -> None:
        """A receive may take a message unseen, even of a stream that has not begun."""
        self._unfollowed.add(pattern)

    def pair_all(self) -> None:
        """Pair the receives whose notes came late."""
        for envelope in list(self._held_up):
            self._pair(envelope)

    def unpaired(self) -> Iterator[Sent]:
        for stream in list(self._streams.values()):
            yield from itertools.islice(stream.notes, len(stream.receives), None)

    def _on_note(self, source: int, fields: Any) -> None:
        call, serial, key, alias, name, tag, payload, head, from_fixture = fields
        payload = payload and Payload(*payload)
        stream = self._streams[key, source, tag]
        stream.notes.append(
            Sent(Call(*call), serial, key, alias, name, tag, payload, head, from_fixture)
        )
        stream.in_step &= stream.alias in (None, alias)
        stream.alias = alias

    def _on_retraction(self, source: int, fields: Any) -> None:
        key, tag, serial = fields
        stream = self._streams[key, source, tag]
        kept = collections.deque(note for note in stream.notes if note.serial != serial)
        stream.in_step &= len(kept) < len(stream.notes)
        stream.notes = kept

    def _pair(self, envelope: Envelope) -> None:
        stream = self._streams[envelope]
        if self._unfollowed:
            stream.in_step &= self._unfollowed.isdisjoint(patterns_for(envelope))
        while stream.receives and stream.notes and self._is_next(envelope, stream.receives[0][0]):
            note, receive = stream.notes.popleft(), heapq.heappop(stream.receives)[1]
            if note.payload is not None and receive.nbytes is not None:
                common = min(len(note.head), len(receive.head), receive.nbytes)
                stream.in_step &= note.payload.nbytes() == receive.nbytes
                stream.in_step &= note.head[:common] == receive.head[:common]
            self._on_pair(note, receive, stream.in_step)
        if not stream.receives:
            self._held_up.discard(envelope)

    def _is_next(self, envelope: Envelope, serial: int) -> bool:
        """False while an earlier receive, not yet complete, may have taken a message."""
        if not self._posted:
            return True
        for pattern in patterns_for(envelope):
            if pattern in self._posted and next(iter(self._posted[pattern])) < serial:
                return False
        return True


def envelope_of(comm: Communicator, peer: Any, tag: Any, wildcards: bool) -> Envelope | None:
    """None for `PROC_NULL`, and for arguments that MPI will refuse."""
    if not (hasattr(peer, "__index__") and hasattr(tag, "__index__")):
        return None
    any_peer, any_tag = wildcards and peer == MPI.ANY_SOURCE, wildcards and tag == MPI.ANY_TAG
    if not (any_peer or 0 <= peer < comm.size) or not (any_tag or tag >= 0):
        return None
    return comm.key, None if any_peer else comm.members[peer], None if any_tag else int(tag)


def is_waiting(note: Sent, comm: Communicator) -> bool:
    """Whether MPI really has a message of the note's stream for us."""
    source = comm.rank_of[note.call.rank]
    return comm.comm.Iprobe(source, note.tag) or comm.comm.Iprobe(source, note.tag)
