"""A rank's own use of MPI between tests, kept apart from the user's messages.

After each test the ranks meet, and look for what the test has left in MPI for the next one.
"""

from __future__ import annotations

import array
import ctypes
import gc
import itertools
import os
import time
from collections.abc import Callable
from traceback import walk_tb
from types import FunctionType, ModuleType, TracebackType
from typing import Any, NamedTuple, TypeVar

from mpi4py import MPI

from pytest_hpcinvariants.frames import is_runner_file

T = TypeVar("T")

_MAX_STRAYS = 1000
_EAGER_BYTES = 1024
_SPINS = 200
_MAX_NAP_SECONDS = 0.005
_MAX_ROOTS = 16
_ODD_NUMBER = 987_654_321
_COMMON_TAGS = range(128)
_MESSAGE_SECONDS = 5.0
_MAX_DEPTH = 5
_MAX_OBJECTS = 20_000
_SHARED_BY_ALL = (type, ModuleType, FunctionType)
_checks = itertools.count()


class Stray(NamedTuple):
    """A message that was sent to this rank, and that it never received."""

    comm: str
    source: int
    tag: int
    nbytes: int


def is_running() -> bool:
    """False before a conftest that set `mpi4py.rc.initialize = False` has started MPI."""
    return MPI.Is_initialized() and not MPI.Is_finalized()


def is_over() -> bool:
    return MPI.Is_finalized()


def place() -> tuple[int, int] | None:
    """Our rank and the world's size."""
    return (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size) if is_running() else None


def make_abort_fatal() -> None:
    """MPICH's MPI_Abort asks the launcher to end the job and then *returns*, so a test that calls
    it from C could still pass. With this setting it raises SIGABRT, which also leaves a stack."""
    if MPI.get_vendor()[0] != "MPICH":
        return
    library = ctypes.CDLL(MPI.__file__)
    index, ignored, handle = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    library.MPI_T_init_thread(MPI.THREAD_SINGLE, ctypes.byref(ignored))
    # Releases that lack the setting do not return.
    if library.MPI_T_cvar_get_index(b"MPIR_CVAR_COREDUMP_ON_ABORT", ctypes.byref(index)) == 0:
        library.MPI_T_cvar_handle_alloc(index, None, ctypes.byref(handle), ctypes.byref(ignored))
        library.MPI_T_cvar_write(handle, ctypes.byref(ctypes.c_int(1)))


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


def requests_in(traceback: TracebackType) -> list[MPI.Request]:
    """Those that the variables of the user's frames hold, directly or a few objects deep."""
    frames = (f for f, _ in walk_tb(traceback) if not is_runner_file(f.f_code.co_filename))
    level: list[object] = [value for frame in frames for value in frame.f_locals.values()]
    requests = []
    for _ in range(_MAX_DEPTH):
        requests += _instances(MPI.Request, level)
        own = (each for each in level if not issubclass(type(each), _SHARED_BY_ALL))
        level = gc.get_referents(*itertools.islice(own, _MAX_OBJECTS))
    return requests


def _instances(kind: type[T], objects: list[Any]) -> list[T]:
    """Less the null handles. `isinstance` could run the code of a proxy."""
    return list({id(o): o for o in objects if issubclass(type(o), kind) and o}.values())


def any_pending(requests: list[MPI.Request]) -> bool:
    return is_running() and any(request and not request.Get_status() for request in requests)


def is_clean() -> bool:
    """Collective: for ranks that cannot be replaced, look as hard as we can for leftovers."""
    comms = _instances(MPI.Intracomm, gc.get_referents(*gc.get_objects()))
    others = [comm for comm in comms if comm not in (MPI.COMM_WORLD, MPI.COMM_SELF)]
    has_message = any(comm.Iprobe() or comm.Iprobe() for comm in others)
    return _collectives_are_in_step() & _no_receive_is_posted() and not has_message


def _no_receive_is_posted() -> bool:
    """A receive whose request was dropped shows only by taking a message that is meant for us."""
    comm = MPI.COMM_WORLD
    offsets = {offset % comm.size for offset in range(-_MAX_ROOTS // 2, _MAX_ROOTS // 2)}
    pairs = [((comm.rank + offset) % comm.size, tag) for offset in offsets for tag in _COMMON_TAGS]
    sends = [comm.Isend(b"", peer, tag) for peer, tag in pairs]
    give_up = time.monotonic() + _MESSAGE_SECONDS
    receives = [comm.Irecv(bytearray()) for _ in pairs]
    return all(wait_for(each, lambda: time.monotonic() > give_up) for each in receives + sends)


def _collectives_are_in_step() -> bool:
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
        #: For agreements within a test, which a failure may leave half done.
        self.comm: MPI.Intracomm | None = None
        self._between_tests: MPI.Intracomm | None = None
        self._unfinished: list[tuple[MPI.Request, array.array[float]]] = []

    def open(self) -> None:
        """Collective: call it only where all ranks are in step."""
        if self.comm is None and is_running():
            self.comm, self._between_tests = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()

    def largest(self, value: float, patience: float) -> float | None:
        """Of all ranks' values, within a test. None if they do not come in time."""
        give_up = time.monotonic() + patience
        return self._largest(self.comm, value, lambda: time.monotonic() > give_up)

    def all_agree(self, vote: bool, give_up: Callable[[], bool]) -> bool:
        """After a test: wait for the other ranks, and say whether all have voted yes."""
        return self._largest(self._between_tests, not vote, give_up) == 0

    def _largest(
        self, comm: MPI.Intracomm | None, value: float, give_up: Callable[[], bool]
    ) -> float | None:
        if comm is None or not is_running():
            return None
        values = array.array("d", [value])
        request = comm.Iallreduce(MPI.IN_PLACE, values, MPI.MAX)
        # If we give the request up, MPI may still write to its array.
        self._unfinished = [each for each in self._unfinished if not each[0].Test()]
        self._unfinished.append((request, values))
        if not wait_for(request, give_up):
            return None
        self._unfinished.pop()
        return values[0]


def take_strays() -> list[Stray]:
    """The messages that were left for us. Call it once all ranks have finished the test."""
    if not is_running():
        return []
    return [*_strays(MPI.COMM_WORLD, "COMM_WORLD"), *_strays(MPI.COMM_SELF, "COMM_SELF")]


def _strays(comm: MPI.Intracomm, name: str) -> list[Stray]:
    strays: list[Stray] = []
    status = MPI.Status()
    # The first probe may only move a message from the transport to the queue.
    while message := comm.Improbe(status=status) or comm.Improbe(status=status):
        nbytes = status.Get_count(MPI.BYTE)
        if len(strays) < _MAX_STRAYS:
            source = status.source if name == "COMM_WORLD" else MPI.COMM_WORLD.rank
            strays.append(Stray(name, source, status.tag, nbytes))
        # A long one would be read from the sender's buffer, which may be gone.
        if nbytes <= _EAGER_BYTES:
            message.Recv([bytearray(nbytes), MPI.BYTE])
    return strays
