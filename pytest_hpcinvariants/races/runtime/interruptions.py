"""Keeps Ctrl-C and pytest-timeout's alarm from landing in the scheduler's own steps.

There, the exception could strand a thread, leave a patch on, or be lost in a weakref's callback.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from pytest_hpcinvariants.races.runtime.origins import Sources
from pytest_hpcinvariants.races.runtime.signals import Handler, handling

_SIGNALS = (signal.SIGINT, signal.SIGALRM)
_PACKAGE = __name__.partition(".")[0] + "."


class Interruptions:
    def __init__(self, sources: Sources, end_schedule: Callable[[], None]) -> None:
        self._sources = sources
        self._end_schedule = end_schedule
        self._pending: BaseException | None = None

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self.raise_pending)
            is_main = threading.current_thread() is threading.main_thread()
            for number in _SIGNALS if is_main else ():
                if callable(handler := signal.getsignal(number)):
                    deferring = functools.partial(self._on_signal, handler)
                    stack.enter_context(handling(number, deferring))
            yield

    def raise_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            raise pending

    def _on_signal(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            is_second = self._pending is not None
            self._pending = error
            self._end_schedule()
            # The user's code may be in a call that is long, or never returns.
            if is_second or self._is_in_users_code(frame):
                raise

    def _is_in_users_code(self, frame: FrameType | None) -> bool:
        while frame and not str(frame.f_globals.get("__name__")).startswith(_PACKAGE):
            if self._sources.is_users(frame):
                return True
            frame = frame.f_back
        return False
