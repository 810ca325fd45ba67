"""Makes a rank write down its Python stack when asked, and however it ends."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import signal
import time
from typing import TYPE_CHECKING, NoReturn

from pytest_hpcinvariants.interpose import replace_attribute
from pytest_hpcinvariants.mpi.launch.parent_death import end_with_parent
from pytest_hpcinvariants.mpi.supervisor.rank_files import ENDING, STACK_SIGNAL

if TYPE_CHECKING:
    from mpi4py import MPI

_FATAL_SIGNALS = [signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL]


class LastWords:
    """With `linger`, an ending rank stays until its keeper ends it.

    That is for ranks that the user launched, whose launcher would end the job, report and all.
    """

    def __init__(self, stack_file: int, linger: bool) -> None:
        self._file = stack_file
        self._linger = linger
        self._pid = os.getpid()
        self._libc = ctypes.CDLL(None)
        self._real_exit = os._exit
        os._exit = self._exit
        os.register_at_fork(after_in_child=self.stand_down)
        self.claim_signals()
        with contextlib.suppress(AttributeError):
            # exit() from C, or a Fortran STOP, then calls raise(STACK_SIGNAL).
            on_exit = self._libc["__cxa_atexit"]
            on_exit(self._libc["raise"], ctypes.c_void_p(STACK_SIGNAL), None)
        if linger:
            # SIGHUP is 1, so this is _exit(1), even while C code holds the GIL.
            self._libc.signal(signal.SIGHUP, self._libc["_exit"])
        else:
            end_with_parent(signal.SIGKILL)

    def claim_signals(self) -> None:
        """Call it again after pytest or MPI has put in handlers of its own."""
        faulthandler.disable()
        if self._linger:
            for number in _FATAL_SIGNALS:  # faulthandler passes the signal on to these
                self._libc.signal(number, self._libc.pause)
        faulthandler.enable(self._file)
        faulthandler.register(STACK_SIGNAL, self._file)

    def catch_abort(self, comm_type: type[MPI.Comm]) -> None:
        """End only the rank that calls `Abort`. The launcher would leave no sign of which."""

        def abort(comm: MPI.Comm, errorcode: int = 0) -> NoReturn:
            self._end(f"called MPI_Abort with code {errorcode}", errorcode & 0xFF)

        # Failing that, an abort is still a failure, as one from C is.
        with contextlib.suppress(RuntimeError):
            replace_attribute(comm_type, "Abort", abort)

    def _exit(self, status: int) -> NoReturn:
        self._end(f"called os._exit({status})", status)

    def _end(self, how: str, code: int) -> NoReturn:
        if os.getpid() == self._pid:
            os.ftruncate(self._file, 0)
            os.write(self._file, f"{ENDING}{how}\n".encode())
            faulthandler.dump_traceback(self._file)
            while self._linger:
                time.sleep(60)
        self._real_exit(code)

    def stand_down(self) -> None:
        faulthandler.disable()
        faulthandler.unregister(STACK_SIGNAL)
        if self._linger:
            for number in [*_FATAL_SIGNALS, signal.SIGHUP]:
                self._libc.signal(number, None)
            self._linger = False
