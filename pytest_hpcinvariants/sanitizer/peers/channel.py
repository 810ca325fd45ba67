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
        for age in (1, 2):
            while self._receive((self._tag - age) % _TAGS) is not None:
                pass

    def listen(self, kind: str, listener: Callable[[int, Any], None]) -> None:
        self._listeners[kind] = listener

    def tell(self, ranks: Iterable[int], kind: str, data: Any = None) -> None:
        """Never blocks. `data` is of built-in types, which marshal much faster than they pickle."""
        note = marshal.dumps((kind, data))
        for rank in ranks:
            request = raw.isend(self.comm, note, rank, self._tag)
            if not raw.test(request):
                raw.keep_until_done(request)

    def communicator_for(self, group: MPI.Group) -> MPI.Intracomm:
        """Collective over `group`. Open MPI sends this call's tag as that of an ordinary
        message, so it must be one that no note has, or a slower rank would take it for a note."""
        return MPI.Intracomm(self.comm).Create_group(group, tag=_TAGS)

    def drain(self) -> None:
        """Hand the notes that have arrived to their listeners."""
        while self.take_one():
            pass

    def take_one(self) -> bool:
        """Like `drain`, for one note. False if none has arrived."""
        if (note := self._receive(self._tag)) is None:
            return False
        kind, data = marshal.loads(note)
        self._listeners[kind](self._status.source, data)
        return True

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
