"""`time.sleep` and the clocks of the `time` module, on the schedule's virtual clock."""

from __future__ import annotations

import ast
import asyncio
import functools
import inspect
import math
import sys
import textwrap
import time
from collections.abc import Callable
from types import CodeType, FrameType

from pytest_hpcinvariants.races.runtime.deadlines import Deadline
from pytest_hpcinvariants.races.runtime.patching import Swap
from pytest_hpcinvariants.races.runtime.scheduler import (
    STEPS_A_TICK,
    TICK,
    ControlledThread,
    current,
)
from pytest_hpcinvariants.units import format_duration

# A real wait ends a little after its deadline, and code relies on it: `while time() <= end`.
# So each move adds these nanoseconds, which are enough to show in each clock's float.
# Each reading adds a quarter of that, since no two readings of a real clock are the same.
_OVERSHOOT = {"monotonic": 10, "perf_counter": 10, "time": 1000}
# These read the clock to work out how much of a caller's timeout is left.
_TIMED_WAITS = ("threading", "queue", "concurrent.futures._base")


def swaps() -> list[Swap]:
    # The replacements are bound methods, which like built-ins do not bind again in a class.
    result = [Swap(time.sleep, _Sleep().sleep)]
    for name, overshoot in _OVERSHOOT.items():
        clock = _TimeFunction(getattr(time, name), getattr(time, f"{name}_ns"), overshoot)
        result += [Swap(clock.real, clock.seconds), Swap(clock.real_ns, clock.nanoseconds)]
    return result


class _TimeFunction:
    __slots__ = ("_overshoot", "_start", "real", "real_ns")

    def __init__(self, real: Callable[[], float], real_ns: Callable[[], int], overshoot: int):
        self.real, self.real_ns = real, real_ns
        self._overshoot = overshoot
        self._start = math.ceil(real()) * 10**9

    def seconds(self) -> float:
        me = current()
        return self.real() if me is None else self._read(me, sys._getframe(1)) / 10**9

    def nanoseconds(self) -> int:
        me = current()
        return self.real_ns() if me is None else self._read(me, sys._getframe(1))

    def _read(self, me: ControlledThread, caller: FrameType) -> int:
        clock = me.record.clock
        clock.uses += 1
        clock.readings += 1
        me.clock_reads += 1
        if me.clock_reads > STEPS_A_TICK:
            # It spins on the clock, which would otherwise stand still.
            clock.pass_busy_time(TICK)
            me.scheduler.count_step(STEPS_A_TICK / 10)
            me.pause(turn="yields")
        now = self._start + clock.now + (4 * clock.moves + clock.readings) * self._overshoot // 4
        return now - clock.jumped if clock.jumped and _times_a_guard(me, caller) else now


def _times_a_guard(me: ControlledThread, caller: FrameType) -> bool:
    """An injected jump must not use up a guard, nor the test's own `wait_until` loop."""
    if caller.f_code is asyncio.BaseEventLoop.time.__code__ and caller.f_back is not None:
        caller = caller.f_back
    timing = caller.f_globals.get("__name__") in _TIMED_WAITS or (
        me.record.sources[caller.f_code.co_filename] == "test" and _polls(caller.f_code)
    )
    if not timing or not (origin := me.where().overridden()).in_test:
        return False
    # A wait that is raced has to see its deadline pass.
    is_raced = me.record.clock.races_own_waits and not origin.forced
    return not (is_raced and caller.f_globals.get("__name__") in _TIMED_WAITS)


@functools.lru_cache(maxsize=256)
def _polls(function: CodeType) -> bool:
    """Whether it has a `while` loop that sleeps."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return False
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.While))
    return any("sleep(" in ast.unparse(loop) for loop in loops)


class _Sleep:
    __slots__ = ("_real",)

    def __init__(self) -> None:
        self._real = time.sleep

    def ready(self) -> bool:
        return False

    def describe(self) -> str:
        return "sleeps"

    def sleep(self, seconds: float, /) -> None:
        me = current()
        # The real one also refuses a bad argument.
        if (
            me is None
            or not seconds >= 0
            or sys._getframe(1).f_globals.get("__name__") == "subprocess"
        ):
            self._real(seconds)
        elif seconds == 0:
            me.log("yields")
            me.pause(turn="yields")
        else:
            me.log("sleeps", f" {format_duration(seconds)}")
            me.pause_until(self, Deadline(me.name, me.where().overridden(), seconds, "delay"))
