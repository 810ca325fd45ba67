"""What a rank leaves behind as it runs, in files that outlive it and that its keeper shares.

The keeper imports this module without the package, so it uses the standard library alone.
"""

from __future__ import annotations

import fcntl
import os
import signal
from typing import NamedTuple

# Ignored by default, so that it harms no rank that cannot answer yet, or any more.
STACK_SIGNAL = signal.SIGURG
#: Starts the line in which a rank says why it is about to end.
ENDING = "Ending: "
FATAL = "Fatal Python error: "
MAX_OUTPUT_BYTES = 128 * 1024
_PHASE_BYTES = 16


class Traces(NamedTuple):
    """Descriptors of nameless files."""

    stdout: int
    stderr: int
    stack: int
    phase: int

    @classmethod
    def create(cls) -> Traces:
        traces = cls(*(nameless_file() for _ in cls._fields))
        for descriptor in (traces.stdout, traces.stderr, traces.stack):
            # Writers then need not know that a reader has emptied the file.
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        return traces

    def set_phase(self, phase: str) -> None:
        os.pwrite(self.phase, phase.encode().ljust(_PHASE_BYTES), 0)

    def get_phase(self) -> str:
        return os.pread(self.phase, _PHASE_BYTES, 0).decode().strip() or "start"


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


def nameless_file() -> int:
    try:
        folder = os.environ.get("TMPDIR") or "/tmp"
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
    except (AttributeError, OSError):
        import tempfile  # slow to import, and every rank's start waits for it

        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
