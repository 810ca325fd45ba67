"""A rank's own use of MPI between tests, kept apart from the user's messages."""

from __future__ import annotations

import array
import itertools
import os
import time
from collections.abc import Callable

from mpi4py import MPI

from pytest_hpcinvariants.mpi.channel import Message

_MAX_STRAYS = 1000
_EAGER_BYTES = 1024
_SPINS = 200
_MAX_NAP_SECONDS = 0.005
_MAX_ROOTS = 16
_ODD_NUMBER = 987_654_321
_checks = itertools.count()


def is_running() -> bool:
    """False before a conftest that set `mpi4py.rc.initialize = False` has started MPI."""
    return MPI.Is_initialized() and not MPI.Is_finalized()


def is_over() -> bool:
    return MPI.Is_finalized()


def place() -> tuple[int, int] | None:
    """Our rank and the world's size."""
    return (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size) if is_running() else None


def comm_type() -> type[MPI.Comm]:
    return MPI.Comm


def wait_for(request: MPI.Request, give_up: Callable[[], bool] = lambda: False) -> bool:
    """Keep MPI progressing until the request completes, but leave the core to busy ranks."""
    polls = 0
    while not request.Test():
        polls += 1
        if polls < _SPINS:
            os.sched_yield()
        elif give_up():
            return False
        else:
            time.sleep(min(polls * 1e-7, _MAX_NAP_SECONDS))
    return True


def collectives_are_in_step() -> bool:
    """A collective that only some ranks called may have left data for the next of its kind."""
    comm, token = MPI.COMM_WORLD, f"in step at check {next(_checks)}"
    everyone = [token] * comm.size
    answers = []
    for root in sorted({*range(min(comm.size, _MAX_ROOTS)), comm.size - 1}):
        is_root = comm.rank == root
        count = array.array("q", [0])
        comm.Reduce(array.array("q", [_ODD_NUMBER]), count, root=root)
        answers += [
            comm.bcast(token, root) == token,
            comm.scatter(everyone, root) == token,
            comm.gather(token, root) == (everyone if is_root else None),
            comm.reduce(token, root=root) == (token * comm.size if is_root else None),
            count[0] == _ODD_NUMBER * comm.size or not is_root,
        ]
    return all(answers) and comm.scan(token) == token * (comm.rank + 1)


class PrivateWorld:
    def __init__(self) -> None:
        self.comm: MPI.Intracomm | None = None

    def open(self) -> None:
        """Collective: call it only where all ranks are in step."""
        if self.comm is None and is_running():
            self.comm = MPI.COMM_WORLD.Dup()

    def sweep(self) -> list[Message]:
        """Wait for the other ranks to finish the test, then list the messages left for us."""
        if not is_running():
            return []
        if self.comm is not None:
            wait_for(self.comm.Ibarrier())
        return [*_strays(MPI.COMM_WORLD, "COMM_WORLD"), *_strays(MPI.COMM_SELF, "COMM_SELF")]


def _strays(comm: MPI.Intracomm, name: str) -> list[Message]:
    strays: list[Message] = []
    status = MPI.Status()
    # The first probe may only move a message from the transport to the queue.
    while message := comm.Improbe(status=status) or comm.Improbe(status=status):
        nbytes = status.Get_count(MPI.BYTE)
        if len(strays) < _MAX_STRAYS:
            source = status.source if name == "COMM_WORLD" else MPI.COMM_WORLD.rank
            strays.append({"comm": name, "source": source, "tag": status.tag, "bytes": nbytes})
        # A long one would be read from the sender's buffer, which may be gone.
        if nbytes <= _EAGER_BYTES:
            message.Recv([bytearray(nbytes), MPI.BYTE])
    return strays
