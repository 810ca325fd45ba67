"""Locks that can be tried without blocking, which MPI's own cannot be.

Each window has a small one of ours beside it. A rank takes the lock there before it asks MPI for
the real one, so it waits in our polling loop, where a deadlock can be found.
"""

from __future__ import annotations

import array

from mpi4py import MPI

#: What each rank's part holds: its lock, whose turn it is on a shared window, and the number of
#: the last test in which taking turns failed.
LOCK, TURN, OUT_OF_TURN = range(3)
_EXCLUSIVE = 1 << 30


class LockTable:
    """It is collective to make and to free, and usable after the ranks' next collective call."""

    def __init__(self, comm: MPI.Comm) -> None:
        self._win = MPI.Win.Allocate(24, 8, comm=MPI.Intracomm(comm))
        self._win.tomemory()[:] = bytes(24)

    def try_lock(self, rank: int, is_exclusive: bool, slot: int = LOCK) -> bool:
        """A lock counts its holders, with a large weight for an exclusive one."""
        before = self.update(rank, slot, _EXCLUSIVE if is_exclusive else 1)
        is_taken = before < (1 if is_exclusive else _EXCLUSIVE)
        if not is_taken:
            self.unlock(rank, is_exclusive, slot)
        return is_taken

    def unlock(self, rank: int, is_exclusive: bool, slot: int = LOCK) -> None:
        self.update(rank, slot, -_EXCLUSIVE if is_exclusive else -1)

    def update(self, rank: int, slot: int, value: int, op: MPI.Op = MPI.SUM) -> int:
        """Apply the operation atomically, and give what was there."""
        given, before = array.array("q", (value,)), array.array("q", (0,))
        self._win.Lock(rank, MPI.LOCK_SHARED, MPI.MODE_NOCHECK)
        self._win.Fetch_and_op(given, before, rank, slot, op)
        self._win.Unlock(rank)
        return before[0]

    def free(self) -> None:
        self._win.Free()
