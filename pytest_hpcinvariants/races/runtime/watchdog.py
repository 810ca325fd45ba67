"""Ends a schedule whose running thread no longer comes back to the scheduler.

Such a thread waits for something real or spins, and would hang the run. A thread outside the
schedule looks four times a second, and halts the schedule as `uncontrolled`.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import signal
import threading
import time
from collections.abc import Iterator

from pytest_hpcinvariants.races.runtime.record import Halt, WaitingThread
from pytest_hpcinvariants.races.runtime.scheduler import ScheduleOver, Scheduler
from pytest_hpcinvariants.races.runtime.signals import handling

# Time is counted in ticks, so that a suspended process does not seem stuck when it goes on.
_TICK = 0.25
_BLOCKED_SECONDS = 3
_BUSY_SECONDS = 15
# A tick with fewer steps made no progress, and one with a smaller share of work was slept.
_FEW_STEPS = 10
_LITTLE_WORK = 0.02
# Where there is one, a signal with no meaning of its own. The rank runner has a use for SIGURG.
_SIGNAL = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else signal.SIGURG
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle")


class Watchdog:
    def __init__(self) -> None:
        #: The schedule that is running.
        self.scheduler: Scheduler | None = None
        self._can_signal = threading.current_thread() is threading.main_thread()
        self._signalled: Scheduler | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        stop = _thread.allocate_lock()
        stop.acquire()
        with contextlib.ExitStack() as stack:
            if self._can_signal:
                stack.enter_context(handling(_SIGNAL, self._on_signal))
            # A raw thread, which a test that counts `threading.enumerate()` does not see.
            done = _thread.allocate_lock()
            done.acquire()
            _thread.start_new_thread(self._watch, (stop, done))
            stack.callback(done.acquire)
            stack.callback(stop.release)
            yield

    def _watch(self, stop: _thread.LockType, done: _thread.LockType) -> None:
        watched, steps, work = None, 0.0, 0.0
        stalled = asleep = 0.0
        try:
            while not stop.acquire(timeout=_TICK):
                scheduler, worked = self.scheduler, time.process_time() - work
                work += worked
                if scheduler is None:
                    continue
                moved = scheduler is not watched or scheduler.record.steps - steps >= _FEW_STEPS
                watched, steps = scheduler, scheduler.record.steps
                if (
                    moved
                    or scheduler.unwinding
                    or scheduler.main.finished
                    or _is_debugged(scheduler)
                ):
                    stalled = asleep = 0
                    continue
                stalled += max(worked, _TICK / 4)  # On a crowded machine, a thread may get little.
                asleep = asleep + _TICK if worked / _TICK < _LITTLE_WORK else 0
                if asleep >= _BLOCKED_SECONDS or stalled >= _BUSY_SECONDS:
                    self._break_in(scheduler, blocked=asleep >= _BLOCKED_SECONDS)
                    stalled = asleep = 0
        finally:
            done.release()

    def _break_in(self, scheduler: Scheduler, blocked: bool) -> None:
        stuck = scheduler.running
        if blocked:
            reason = f"{stuck.name} has blocked outside our control for {_BLOCKED_SECONDS} s"
            advice = (
                "It waits for something real: a process, a lock that was held as the test began, "
                "or a socket or thread made before it.\nMake that in the test or in a "
                "function-scoped fixture, or put a stand-in in its place."
            )
        else:
            reason = f"the schedule never ends: {stuck.name} has run for {_BUSY_SECONDS} s on end"
            advice = (
                "Threads switch only at a lock, a wait or a sleep. If it spins on a plain "
                "variable, put time.sleep(0) in the loop."
            )
        stack = scheduler.record.sources.stack(stuck.frame())
        waiting = [WaitingThread(stuck.name, stack, "is stuck")]
        others = [line for line in scheduler.who_waits() if line.who != stuck.name]
        scheduler.request_halt(Halt("uncontrolled", reason, waiting + others, advice))
        if stuck is scheduler.main and self._can_signal:
            # Only a signal gets a thread out of a system call, and only the main thread.
            self._signalled = scheduler
            signal.pthread_kill(stuck.ident, _SIGNAL)
            return
        ident = ctypes.c_ulong(stuck.ident)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(ScheduleOver))
        if stuck is not scheduler.main:
            scheduler.abandon_running_thread()

    def _on_signal(self, *_: object) -> None:
        scheduler, self._signalled = self._signalled, None
        if scheduler is not None and scheduler is self.scheduler:
            raise ScheduleOver


def _is_debugged(scheduler: Scheduler) -> bool:
    stack = scheduler.record.sources.stack(scheduler.running.frame())
    modules = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in stack)
    return any(module in _DEBUGGERS for module in modules)
