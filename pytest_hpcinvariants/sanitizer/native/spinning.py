"""Tells a polling loop in compiled code that can only wait from one that may end by itself.

There is no source to read, so we look at the caller instead. If its registers, its stack and its
globals are the same at two polls, then it counts nothing, and goes round for ever.
"""

from __future__ import annotations

import ctypes
import dis
import mmap
import re
import sys
import threading
from pathlib import Path
from types import FrameType

from pytest_hpcinvariants.sanitizer.native.c_call import Library
from pytest_hpcinvariants.sanitizer.state.loops import user_frames
from pytest_hpcinvariants.sanitizer.state.records import Caller

# As a library's table of symbols has them. The C library counts the calls of MPI_Wtime itself.
_CLOCKS = re.compile(
    rb"\0(clock_gettime|gettimeofday|timespec_get|times?|clock|alarm|setitimer|omp_get_wtime"
    rb"|_ZNSt\w{0,8}6chrono\w+3nowEv)\0"
)

#: By thread.
watches: dict[int, CompiledLoopWatch] = {}


class CompiledLoopWatch:
    """Watches the polls of the thread that makes it until `stop`, for the `deadlock` rule."""

    def __init__(self, call: Caller) -> None:
        self._path = call.compiled[0] if call.compiled else ""
        self._digests: set[int] = set()
        self._has_repeated = False
        watches[threading.get_ident()] = self

    def see_poll(self, library: Library, caller: int) -> None:
        digest = library.dll.hpc_digest_caller
        digest.restype, digest.argtypes = ctypes.c_ssize_t, [ctypes.c_ssize_t]
        now = digest(caller)
        self._has_repeated = now in self._digests
        self._digests.add(now)

    def stop(self) -> None:
        watches.pop(threading.get_ident(), None)

    def why_it_may_end(self) -> str | None:
        if any(map(_is_in_loop, user_frames(sys._getframe()))):
            return "may be a loop in Python, which polls through compiled code"
        if not self._has_repeated:
            return "counts its turns or reads a clock"
        return "is in code that can read a clock" if _names_a_clock(self._path) else None


def _is_in_loop(frame: FrameType) -> bool:
    jumps = (each for each in dis.get_instructions(frame.f_code) if "JUMP" in each.opname)
    return any(jump.argval <= frame.f_lasti <= jump.offset for jump in jumps)


def _names_a_clock(path: str) -> bool:
    try:
        with (
            Path(path).open("rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
        ):
            return _CLOCKS.search(data) is not None
    except OSError:
        return True
