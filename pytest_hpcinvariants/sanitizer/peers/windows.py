"""What we keep about a window: every rank's memory, and the epochs that this rank has open."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.peers.locks import LockTable
from pytest_hpcinvariants.sanitizer.state.communicators import Communicator
from pytest_hpcinvariants.sanitizer.state.epochs import Epochs
from pytest_hpcinvariants.sanitizer.state.history import Attachment, Place
from pytest_hpcinvariants.sanitizer.state.records import Caller, Envelope

#: The windows whose every call we have seen, so that we know their epochs.
followed: dict[Window, None] = {}


class Exposed(NamedTuple):
    """One rank's memory in a window."""

    #: A dynamic window has no size, and starts at address 0.
    address: int
    size: int | None
    unit: int
    #: What the array that was given for it holds.
    element: str | None


class Window:
    """Kept as an attribute of the MPI window. It is collective to make.

    With no `made_by`, the window was made unseen. Only its bounds and fences are checked then.
    """

    def __init__(
        self, win: MPI.Win, comm: Communicator, made_by: Caller | None, element: str | None = None
    ) -> None:
        # The user's object keeps the memory alive, which we read.
        self.win, self.comm, self.made_by, self.epochs = win, comm, made_by, Epochs()
        #: By rank: our locks that this rank holds, and whether each is exclusive.
        self.held: dict[int, bool] = {}
        self.locks = LockTable(comm.comm) if made_by and comm.members[1:] else None
        self.is_dynamic = win.flavor == MPI.WIN_FLAVOR_DYNAMIC
        self.is_shared = win.flavor == MPI.WIN_FLAVOR_SHARED and bool(comm.members[1:])
        mine = Exposed(0, None, 1, None) if self.is_dynamic else Exposed(*win.attrs, element)
        self.exposed: list[Exposed] = comm.comm.allgather(mine)
        self.places = [self._place(rank) for rank in range(len(self.exposed))]
        self.attached: set[Attachment] = set()
        #: The memory that this rank can store to, by address and size, and the place of each.
        self.reachable: dict[tuple[int, int], Place] = {}
        for rank in range(len(self.exposed)) if self.is_shared else ():
            memory, _ = win.Shared_query(rank)
            self.reachable[memory.address, len(memory)] = self.places[rank]
        if mine.size and not self.is_shared:
            self.reachable[mine.address, mine.size] = self.places[comm.rank]
        win.Set_attr(_keyval(), self)
        if made_by is not None:
            followed[self] = None

    def release(self, rank: int) -> None:
        if self.locks is not None and rank in self.held:
            self.locks.unlock(rank, self.held.pop(rank))

    def _place(self, rank: int) -> Place:
        member = self.comm.members[rank]
        name = f"rank {member}, in {self.comm.name}"
        if self.is_shared:  # each rank sees this memory at an address of its own
            return Place((self.comm.key, member), name)
        return Place(member, name, self.exposed[rank].address, self.comm.key)


def window(win: Any) -> Window | None:
    """None if it was made unseen, and has had no fence since."""
    known: Window | None = win.Get_attr(_keyval()) if win else None
    return known


def held_locks() -> frozenset[Envelope]:
    """All that this rank holds, as a `Stall` lists them."""
    return frozenset(
        (each.comm.key, each.comm.members[rank], int(is_exclusive))
        for each in followed
        for rank, is_exclusive in each.held.items()
    )


def lose_track() -> None:
    """Call it when windows may be used out of our sight, as in a test that is not sanitized."""
    for each in followed:
        each.epochs = Epochs()
    followed.clear()


def _note_freed(win: MPI.Win, keyval: int, known: Window) -> None:
    followed.pop(known, None)
    if known.locks is not None:
        known.locks.free()
    known.comm.comm.Free()


@functools.cache
def _keyval() -> int:
    return MPI.Win.Create_keyval(delete_fn=_note_freed)
