"""Notes between the ranks' sanitizers, on a communicator that the user never sees."""

from __future__ import annotations

import functools
import itertools
import marshal
from collections.abc import Callable, Iterable
from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.state import raw

_TAGS = 30_000
_MAX_BATCH = 200

_tests = itertools.count()


class Channel:
    """One test's notes. Those from one rank arrive in order, and never in a later test.

    Every rank must make its channel at the same point, because the first one copies `COMM_WORLD`.
    """

    def __init__(self) -> None:
        self.comm = _private_world()
        self.rank, self.size, self.test_number = self.comm.rank, self.comm.size, next(_tests)
        self._tag = self.test_number % _TAGS
        self._status = MPI.Status()
        self._listeners: dict[str, Callable[[int, Any], None]] = {}
        self._batches: dict[int, list[tuple[str, Any]]] = {}
        for age in (1, 2):
            while self._receive((self._tag - age) % _TAGS) is not None:
                pass

    def listen(self, kind: str, listener: Callable[[int, Any], None]) -> None:
        self._listeners[kind] = listener

    def tell(self, ranks: Iterable[int], kind: str, data: Any = None) -> None:
        """Never blocks. `data` is of built-in types, which marshal much faster than they pickle."""
        if self._batches:
            self._send_batches()
        for rank in ranks:
            self._send(rank, [(kind, data)])

    def tell_later(self, rank: int, kind: str, data: Any) -> None:
        """Like `tell`, but it goes with others, when we next tell or listen.

        MPICH holds each note against all receives that its rank has posted, on any communicator.
        """
        self._batches.setdefault(rank, []).append((kind, data))
        if len(self._batches[rank]) >= _MAX_BATCH:
            self._send_batches()

    def communicator_for(self, group: MPI.Group) -> MPI.Intracomm:
        """Collective over `group`. Open MPI sends this call's tag as that of an ordinary
        message, so it must be one that no note has, or a slower rank would take it for a note."""
        return MPI.Intracomm(self.comm).Create_group(group, tag=_TAGS)

    def drain(self) -> None:
        """Hand the notes that have arrived to their listeners."""
        while self.take_one():
            pass

    def take_one(self) -> bool:
        """Like `drain`, for what one rank has sent at once. False if none has arrived."""
        if self._batches:
            self._send_batches()
        if (batch := self._receive(self._tag)) is None:
            return False
        source = self._status.Get_source()
        for kind, data in marshal.loads(batch):
            self._listeners[kind](source, data)
        return True

    def _send_batches(self) -> None:
        while self._batches:
            self._send(*self._batches.popitem())

    def _send(self, rank: int, batch: list[tuple[str, Any]]) -> None:
        request = raw.isend(self.comm, marshal.dumps(batch), rank, self._tag)
        if not raw.test(request):
            raw.keep_until_done(request)

    def _receive(self, tag: int) -> bytearray | None:
        status = self._status
        arguments = self.comm, MPI.ANY_SOURCE, tag, status
        # The first probe may only move a message from the transport to the queue.
        message = raw.improbe(*arguments) or raw.improbe(*arguments)
        if message is None:
            return None
        note = bytearray(status.Get_count())
        raw.receive_matched(message, note)
        return note


@functools.cache
def _private_world() -> MPI.Comm:
    # Unlike Dup, Split runs none of the user's attribute callbacks.
    return MPI.COMM_WORLD.Split()
