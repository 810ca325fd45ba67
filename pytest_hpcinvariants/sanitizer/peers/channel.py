"""Notes between the ranks' sanitizers, on a communicator that the user never sees."""

from __future__ import annotations

import collections
import functools
import itertools
import marshal
from collections.abc import Callable, Iterable
from typing import Any

from mpi4py import MPI

_TAGS = 30_000

_tests = itertools.count()
_unfinished: collections.deque[MPI.Request] = collections.deque()


class Channel:
    """Collective to make. Notes from one rank arrive in order, and never in a later test."""

    def __init__(self) -> None:
        self.comm = _private_world()
        self._tag = next(_tests) % _TAGS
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
            request = self.comm.Isend(note, rank, self._tag)
            if not request.Test():
                keep_until_done(request)

    def communicator_for(self, group: MPI.Group) -> MPI.Intracomm:
        """Collective over `group`. Open MPI sends this call's tag as that of an ordinary
        message, so it must be one that no note has, or a slower rank would take it for a note."""
        return MPI.Intracomm(self.comm).Create_group(group, tag=_TAGS)

    def drain(self) -> None:
        """Hand the notes that have arrived to their listeners."""
        while (note := self._receive(self._tag)) is not None:
            kind, data = marshal.loads(note)
            self._listeners[kind](self._status.source, data)

    def _receive(self, tag: int) -> bytearray | None:
        probe, status = self.comm.Improbe, self._status
        # The first probe may only move a message from the transport to the queue.
        message = probe(MPI.ANY_SOURCE, tag, status) or probe(MPI.ANY_SOURCE, tag, status)
        if message is None:
            return None
        note = bytearray(status.count)
        message.Recv(note)
        return note


def keep_until_done(request: MPI.Request) -> None:
    """Take over a request that nobody will wait for, which keeps its buffer alive."""
    for _ in range(min(2, len(_unfinished))):
        oldest = _unfinished.popleft()
        if not oldest.Test():
            _unfinished.append(oldest)
    _unfinished.append(request)


def sends_are_done() -> bool:
    pending = [each for each in _unfinished if not each.Test()]
    _unfinished.clear()
    _unfinished.extend(pending)
    return not pending


@functools.cache
def _private_world() -> MPI.Comm:
    # Unlike Dup, Split runs none of the user's attribute callbacks.
    return MPI.COMM_WORLD.Split()
