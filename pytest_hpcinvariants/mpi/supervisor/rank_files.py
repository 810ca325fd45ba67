"""The nameless files and pipes that a rank shares with its supervisor.

What the rank writes there survives its crash, and can be read while it is stuck.
"""

from __future__ import annotations

import fcntl
import os
import signal
from typing import Any, NamedTuple, cast

from pytest_hpcinvariants.mpi.supervisor.messages import Phase, RankState

#: Hardly any program or library uses the last real-time signal.
INTERRUPT_SIGNAL = signal.NSIG - 1
#: Follows a stack that is known to be whole.
END_OF_STACK = "\0"
MAX_OUTPUT_BYTES = 128 * 1024
_PHASE_BYTES = 16


class RankFiles(NamedTuple):
    """Descriptors."""

    stdout: int
    stderr: int
    #: A stack that the supervisor asked for.
    stack: int
    #: The stack at which the rank ended.
    crash: int
    #: The phase, and then the last call.
    progress: int
    #: Two pipes that ask for a stack. See `stack_service`.
    asked: int
    ask: int
    asked_without_gil: int
    ask_without_gil: int

    @classmethod
    def create(cls) -> RankFiles:
        # Output may be large. The rest must work even when the disk is full.
        files = [_disk_file(), _disk_file(), memory_file(), memory_file()]
        for descriptor in files:
            # Writers then need not know that a reader has emptied the file.
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        return cls._make([*files, memory_file(), *os.pipe(), *os.pipe()])

    def set_phase(self, phase: Phase) -> None:
        os.pwrite(self.progress, phase.encode().ljust(_PHASE_BYTES), 0)

    def set_last_call(self, name: str, argument: int) -> None:
        os.pwrite(self.progress, f"{name} {argument:d}".encode(), _PHASE_BYTES)

    def phase(self) -> Phase:
        phase = os.pread(self.progress, _PHASE_BYTES, 0).decode().strip(" \0")
        return cast(Phase, phase or "start")

    def state(self, stack_file: int) -> RankState:
        last_call: Any
        last_call, _, argument = os.pread(self.progress, 128, _PHASE_BYTES).decode().partition(" ")
        return RankState(
            phase=self.phase(),
            stack=read_text(stack_file),
            stdout=read_text(self.stdout),
            stderr=read_text(self.stderr),
            last_call=last_call,
            last_argument=int(argument or 0),
        )


def size_of(descriptor: int) -> int:
    return os.fstat(descriptor).st_size


def read_text(descriptor: int, start: int = 0, end: int | None = None) -> str:
    """A file's text, less the middle of a long one."""
    end = size_of(descriptor) if end is None else end
    left_out = end - start - MAX_OUTPUT_BYTES
    if left_out <= 0:
        return os.pread(descriptor, max(end - start, 0), start).decode(errors="replace")
    half = MAX_OUTPUT_BYTES // 2
    first, last = read_text(descriptor, start, start + half), read_text(descriptor, end - half, end)
    return f"{first}\n[... {left_out:,} bytes left out ...]\n{last}"


def memory_file() -> int:
    # Builds of Python for old C libraries, such as conda's, lack the call.
    return os.memfd_create("hpcinvariants") if hasattr(os, "memfd_create") else _disk_file()


def _disk_file() -> int:
    import tempfile  # slow to import, and a forked supervisor has it already

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
