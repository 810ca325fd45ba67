"""Inside a rank: writes its Python stack when the supervisor asks.

A signal will not do for the request. Any library can take its handler, as PETSc does, and it
wakes a `sleep`, which changes the test. So the request is a byte on a pipe, and the C library's
`aio_read` waits for it and then calls a function on a new thread. There are two such pipes:

- One calls Python. It takes the GIL, so the stack stands still while it is written.
- If no answer comes, compiled code holds the GIL, and the stack stands still anyway. The other
  pipe then calls the C function behind `faulthandler.register`, which needs no GIL.
"""

from __future__ import annotations

import ctypes
import errno
import faulthandler
import os
import signal

from pytest_hpcinvariants.mpi.supervisor.rank_files import END_OF_STACK, RankFiles

_SIGEV_THREAD = 2
#: Only Python can wait for a request again, so this many can be served while the GIL is held.
_REQUESTS_WITHOUT_GIL = 4
#: Names one of faulthandler's registrations. The signal itself is never sent.
_SLOT = signal.NSIG - 3


class _Read(ctypes.Structure):
    """Linux's `struct aiocb`."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("descriptor", "operation", "priority")),
        ("buffer", ctypes.c_void_p),
        ("length", ctypes.c_size_t),
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("private", ctypes.c_char * 256),
    )


def dumping_function(slot: int, file: int) -> int:
    """The address of a C function that, given `slot`, writes all threads' stacks to `file`."""
    faulthandler.register(slot, file)
    handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    address: int = handler_of(slot)
    return address


class StackService:
    def __init__(self, files: RankFiles) -> None:
        self._file = files.stack
        self._library = ctypes.CDLL("librt.so.1")
        self._byte = ctypes.c_char()
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._answer)
        in_python = ctypes.cast(self._callback, ctypes.c_void_p).value
        in_c = dumping_function(_SLOT, files.stack)
        self._reads = [self._read(files.asked, in_python)]
        self._reads += [
            self._read(files.asked_without_gil, in_c) for _ in range(_REQUESTS_WITHOUT_GIL)
        ]
        # The C library uses these until the process ends, which is after Python has.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._wait_for_requests()

    def _read(self, pipe: int, function: int | None) -> _Read:
        where = {"descriptor": pipe, "buffer": ctypes.addressof(self._byte), "length": 1}
        return _Read(**where, notify=_SIGEV_THREAD, function=function, argument=_SLOT)

    def _wait_for_requests(self) -> None:
        for read in map(ctypes.byref, self._reads):
            if self._library.aio_error(read) != errno.EINPROGRESS:
                self._library.aio_read(read)

    def _answer(self, argument: object) -> None:
        faulthandler.dump_traceback(self._file)
        self._wait_for_requests()
        os.write(self._file, END_OF_STACK.encode())
