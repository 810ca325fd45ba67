"""Borrows a signal for the length of a search, and gives it back exactly as it was."""

from __future__ import annotations

import contextlib
import ctypes
import signal
from collections.abc import Callable, Iterator
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

# More than a `struct sigaction` takes on any system. We only store it, and never look inside.
_ACTION_BYTES = 512
_sigaction = ctypes.CDLL(None).sigaction


@contextlib.contextmanager
def handling(number: int, handler: Handler) -> Iterator[None]:
    """Have `handler` take a signal inside the block. Only the main thread may call this.

    `signal.signal` alone cannot undo its work: it does not know of a handler that C code has
    installed, such as that of `faulthandler.register` or of an MPI library.
    """
    action = ctypes.create_string_buffer(_ACTION_BYTES)
    _sigaction(number, None, action)
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if before is None else before)
        _sigaction(number, action, None)
