"""Treats a thread that has only polled for a long time as one that is blocked.

A loop around `Test` or `Iprobe` may also end by itself: on a timeout, after so many turns, or when
its own work is done. So during the last second we watch it, and it counts as blocked only if it
reads no clock, counts towards no bound and does next to no work.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import threading
import time
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, Protocol

from pytest_hpcinvariants.findings import is_ignored
from pytest_hpcinvariants.frames import is_our_file
from pytest_hpcinvariants.sanitizer.peers.waiting import BlockedThread, Needs, Waiting, seconds
from pytest_hpcinvariants.sanitizer.state import loops
from pytest_hpcinvariants.sanitizer.state.records import Caller

POLLING_SECONDS = 5.0
_WATCHED_SHARE = 0.2
_MAX_WORK_SECONDS_A_POLL = 1e-3
_MAX_THINGS_POLLED = 1000
_CLOCKS = {"time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime"}
_CLOCKS |= {f"{name}_ns" for name in _CLOCKS} | {"now", "utcnow", "today", "times"}

_cpu_seconds = functools.partial(time.clock_gettime, time.CLOCK_THREAD_CPUTIME_ID)


class LoopWatch(Protocol):
    """Watches one thread's polling loop, from when it is made until `stop`."""

    def stop(self) -> None: ...

    def why_it_may_end(self) -> str | None:
        """Such as "reads a clock". None for a loop that only a message can end."""


class _PythonLoopWatch:
    def __init__(self) -> None:
        self._counters = loops.counters(sys._getframe())
        self._polls, self._work, self._left_at = 0, 0.0, _cpu_seconds()
        self._can_see = sys.getprofile() is None
        # mpi4py's clock is no built-in function, so a profiler does not see it called.
        self._reads_a_clock = any(map(_names_wtime, loops.user_frames(sys._getframe())))
        if self._can_see:
            sys.setprofile(self._on_event)

    def stop(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def why_it_may_end(self) -> str | None:
        if not self._can_see:
            return "runs under a profiler"
        if self._reads_a_clock:
            return "reads a clock"
        if self._counters is None or loops.counters(sys._getframe()) != self._counters:
            return "counts its turns"
        return "does other work" if self._work > _MAX_WORK_SECONDS_A_POLL * self._polls else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        caller = frame.f_back
        if not is_our_file(frame.f_code.co_filename):
            if event == "c_call" and argument.__name__ in _CLOCKS:
                self._reads_a_clock = True
            elif event == "call":
                self._reads_a_clock |= _names_wtime(frame)
        elif frame.f_code.co_name == "intercepted" and caller is not None:
            if event == "call" and not is_our_file(caller.f_code.co_filename):
                self._polls, self._work = (
                    self._polls + 1,
                    self._work + _cpu_seconds() - self._left_at,
                )
            elif event == "return":
                self._left_at = _cpu_seconds()


def _names_wtime(frame: FrameType) -> bool:
    return "Wtime" in frame.f_code.co_names


@dataclasses.dataclass
class _Streak:
    since: float = dataclasses.field(default_factory=seconds)
    needs: dict[Hashable, Needs] = dataclasses.field(default_factory=dict)
    watch: LoopWatch | None = None
    blocked: BlockedThread | None = None
    is_excused: bool = False


class Polling:
    """For each thread, the polls that have found nothing since its last call of another kind."""

    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting
        self.streaks: dict[int, _Streak] = {}
        self.watch_compiled_loop: Callable[[Caller], LoopWatch] | None = None

    def found_nothing(self, call: Caller, subject: Hashable, needs: Needs) -> None:
        """A poll has failed. Polls for the same thing have an equal `subject`."""
        ident = threading.get_ident()
        streak = self.streaks.get(ident) or self.streaks.setdefault(ident, _Streak())
        if streak.is_excused or is_ignored("deadlock"):
            return
        streak.needs[subject] = needs
        streak.is_excused = len(streak.needs) > _MAX_THINGS_POLLED
        polled = seconds() - streak.since
        if streak.watch is None:
            if polled > POLLING_SECONDS * (1 - _WATCHED_SHARE):
                in_c = call.compiled and self.watch_compiled_loop
                streak.watch = in_c(call) if in_c else _PythonLoopWatch()
                streak.since = seconds() - POLLING_SECONDS * (1 - _WATCHED_SHARE)
        elif polled > POLLING_SECONDS:
            self._block(call, streak, streak.watch)

    def end(self) -> None:
        """This thread has got somewhere."""
        self._waiting.progress.steps += 1
        streak = self.streaks.pop(threading.get_ident(), None)
        if streak is not None and streak.watch is not None:
            streak.watch.stop()
            self._waiting.unblock()

    def _block(self, call: Caller, streak: _Streak, watch: LoopWatch) -> None:
        if streak.blocked is None:
            watch.stop()
            if why := watch.why_it_may_end():
                streak.is_excused = True
                self._waiting.findings.stand_down("deadlock", f"the loop at {call.location} {why}")
                return
            streak.blocked = BlockedThread(
                call,
                lambda: [need for needs in streak.needs.values() for need in needs()],
                needs_all=False,
                is_polling=True,
                since=streak.since,
            )
        try:
            self._waiting.tick(streak.blocked)
        except BaseException:
            self.end()
            raise
