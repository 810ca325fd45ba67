"""What we keep about a window: every rank's size, and the accesses of the current epoch."""

from __future__ import annotations

import functools

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.state.communicators import Communicator, adopt
from pytest_hpcinvariants.sanitizer.state.operations import Operation
from pytest_hpcinvariants.sanitizer.state.records import Access


class Window:
    """Kept as an attribute of the MPI window. Collective to make."""

    def __init__(self, win: MPI.Win, private: MPI.Comm, origin: int, name: str) -> None:
        comm = adopt(private, origin, name)
        assert comm is not None
        self.comm: Communicator = comm
        is_dynamic = win.flavor == MPI.WIN_FLAVOR_DYNAMIC
        _, size, unit = win.attrs
        #: Each rank's size in bytes, if it has one, and its displacement unit.
        self.shapes: list[tuple[int | None, int]] = private.allgather(
            (None, 1) if is_dynamic else (size, unit)
        )
        win.Set_attr(_keyval(), self)


class Epoch:
    """This rank's use of one window in one test."""

    def __init__(self) -> None:
        #: By target: the operations that a flush, an unlock or a fence will complete.
        self.pending: dict[int, list[Operation]] = {}
        #: By target. None unless a fence has opened the epoch.
        self.accesses: dict[int, list[Access]] | None = None


def window(win: MPI.Win) -> Window | None:
    """None if it was made unseen, and has had no fence since."""
    known: Window | None = win.Get_attr(_keyval()) if win else None  # type: ignore[assignment]
    return known


@functools.cache
def _keyval() -> int:
    return MPI.Win.Create_keyval(delete_fn=lambda win, keyval, known: known.comm.comm.Free())
