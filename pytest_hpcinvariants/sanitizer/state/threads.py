"""Tells whether a rank's other threads could still make an MPI call, and so end a deadlock."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Collection
from types import FrameType

from pytest_hpcinvariants.frames import is_stdlib_file
from pytest_hpcinvariants.sanitizer.state.loops import user_frames

#: After a wait this long, background threads that have never called MPI are taken not to.
BACKGROUND_SECONDS = 2.0

_callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class OtherThreads:
    """Make it when the test starts, to know which threads are older."""

    def __init__(self) -> None:
        self._older = weakref.WeakSet(threading.enumerate())
        #: A thread other than the main one has called MPI in this test.
        self.have_called = False

    def note_caller(self) -> None:
        """Call it for a call of MPI from any thread but the main one."""
        self.have_called = True
        _callers.add(threading.current_thread())

    def busy(self, blocked: Collection[int] = (), waited: float = float("inf")) -> str | None:
        """The name of a thread that may yet call MPI. Those with `blocked` idents will not."""
        frames = sys._current_frames()  # the only view of other threads that Python has
        # Our own would make a cycle, which keeps the user's buffers exported after their call.
        del frames[threading.get_ident()]
        threads = {thread.ident: thread for thread in threading.enumerate()}
        if None in threads:  # it is just starting
            return threads[None].name
        for ident, frame in frames.items():
            thread = threads.get(ident)
            if ident in blocked or _waits_for_a_thread(frame) or _is_progress_bar(thread):
                continue
            if thread is None:
                return "one that threading does not know"
            if waited < BACKGROUND_SECONDS or not self._is_background(thread, frame):
                return thread.name
        return None

    def _is_background(self, thread: threading.Thread, frame: FrameType) -> bool:
        """An earlier test left it behind, or it is a daemon that runs only an installed library."""
        if thread in _callers or thread is threading.main_thread():
            return False
        paths = [each.f_code.co_filename for each in user_frames(frame)]
        is_a_librarys = bool(paths) and all("-packages/" in path for path in paths)
        return thread in self._older or (thread.daemon and is_a_librarys)


def _is_progress_bar(thread: threading.Thread | None) -> bool:
    """tqdm's monitor outlives its bars, and only ever redraws them."""
    return type(thread).__module__.endswith("tqdm._monitor")


def _waits_for_a_thread(frame: FrameType) -> bool:
    """With no timeout, so that it stays as it is until another thread acts."""
    code = frame.f_code
    if not is_stdlib_file(code.co_filename):
        return False
    if code.co_filename.endswith("futures/thread.py"):
        return code.co_name == "_worker"
    is_wait = code.co_name in ("wait", "join", "_wait_for_tstate_lock")
    is_threading = code.co_filename.endswith("/threading.py")
    return is_wait and is_threading and frame.f_locals.get("timeout") in (None, -1)
