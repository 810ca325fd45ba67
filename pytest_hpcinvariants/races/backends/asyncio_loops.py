"""asyncio: each turn of a loop is a scheduling point, and its timers are on the virtual clock.

The standard loop is patched in its class, so that it is under control whoever makes it:
`asyncio.run`, pytest-asyncio or anyio. asyncio has no public way to step a loop or to look at
a task without touching it, so this module and `tasks` use its private names.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from pytest_hpcinvariants.races.backends.asyncio_tasks import Future, Task, TaskState
from pytest_hpcinvariants.races.runtime.deadlines import Deadline
from pytest_hpcinvariants.races.runtime.patching import Patches
from pytest_hpcinvariants.races.runtime.record import Halt, WaitingThread
from pytest_hpcinvariants.races.runtime.scheduler import ControlledThread, Scheduler, current
from pytest_hpcinvariants.races.search.choices import DEADLINE, FREE, SWITCH, Cost
from pytest_hpcinvariants.units import format_duration

# How far tied timers may run apart. A cancellation through `wait_for` takes three turns.
_MAX_TURNS_APART = 5

_Loop: Any = asyncio.BaseEventLoop
_real_run_once = _Loop._run_once
_real_call_at = _Loop.call_at
_real_create_task = _Loop.create_task
_real_create_future = _Loop.create_future
_real_call_exception_handler = _Loop.call_exception_handler
_real_run_handle = asyncio.Handle._run


def install(patches: Patches) -> None:
    patches.set(_Loop, "_run_once", _run_once)
    patches.set(_Loop, "call_at", _call_at)
    patches.set(_Loop, "create_task", _create_task)
    patches.set(_Loop, "create_future", _create_future)
    patches.set(_Loop, "call_exception_handler", _call_exception_handler)
    patches.set(asyncio.Handle, "_run", _run_handle)


def open_loop() -> asyncio.AbstractEventLoop | None:
    """A loop that the calling thread has already run in this schedule, for a fixture."""
    me = current()
    controls = me.scheduler.attached.values() if me else ()
    loops = (c.loop for c in controls if isinstance(c, _ControlledLoop) and c.controlled is me)
    return next((loop for loop in loops if not loop.is_closed()), None)


class _Timer(asyncio.TimerHandle):
    deadline: Deadline
    control: _ControlledLoop
    #: The task that set it, and the frame of the `wait_for` or `wait` that did so.
    task: TaskState | None
    setter: Any
    has_run = False

    def cancel(self) -> None:
        if not self.has_run:
            self.deadline.note_completion()
        self.control.record.clock.discard(self.deadline)
        self.control.timers.pop(self.deadline, None)
        super().cancel()


class _ControlledLoop:
    """One loop's state in one schedule."""

    def __init__(self, scheduler: Scheduler, loop: Any) -> None:
        self.record = scheduler.record
        self.loop = loop
        self.controlled: ControlledThread | None = None
        self.timers: dict[Deadline, _Timer] = {}
        self.tasks: dict[asyncio.Task[Any], TaskState] = {}
        #: Timers that are due, with the turns that each still sits out.
        self.due: dict[Deadline, int] = {}
        self.tied: set[Deadline] = set()
        scheduler.task_listers.append(self.who_waits)

    def ready(self) -> object:
        return self.loop._ready or self.loop._stopping or self.due

    def describe(self) -> str:
        return "runs an event loop that has nothing to do"

    def who_waits(self) -> list[WaitingThread]:
        return [state.waiting() for task, state in self.tasks.items() if not task.done()]

    def expire(self, deadlines: list[Deadline]) -> None:
        """Run these timers in the next turn, except those that the schedule holds back."""
        if len(deadlines) > 1 and not all(deadline.is_safety_net for deadline in deadlines):
            self.record.clock.reached_deadline = True
            self.tied.update(deadlines)
            self._spread(deadlines, DEADLINE)
        elif deadlines[0].injected is not None:
            # A sleep that has just ended may be the completion, so now they tie, at no more cost.
            ended = [d for d, turns in self.due.items() if d.kind == "delay" and not turns]
            self._spread([*ended, *deadlines], SWITCH)
        else:
            self.due.update(dict.fromkeys(deadlines, 0))

    def _spread(self, deadlines: list[Deadline], cost: Cost) -> None:
        prompt, late = list(deadlines), {}
        while len(prompt) > 1:
            # Holding one back by no turn puts it last, where the last one is already.
            delays = [(d, turns) for turns in range(_MAX_TURNS_APART + 1) for d in prompt]
            delays.remove((prompt[-1], 0))
            option = self.record.choose([FREE, *[cost] * len(delays)])
            if option == 0:
                break
            deadline, turns = delays[option - 1]
            prompt.remove(deadline)
            late[deadline] = turns
        others = {d: turns for d, turns in self.due.items() if d not in deadlines}
        self.due = {**others, **dict.fromkeys(prompt, 0), **late}

    def turn(self, me: ControlledThread) -> None:
        self.controlled = me
        # The one file that is always there is the loop's own wake-up socket.
        if not self.ready() and len(self.loop._selector.get_map()) > 1:
            reason = "an event loop waits for a real socket or pipe, which is not on our clock"
            advice = "Put an in-memory stand-in in its place, such as an asyncio.Queue."
            me.scheduler.halt(Halt("uncontrolled", reason, self.who_waits(), advice))
        me.pause(self)
        due, self.due = self.due, {}
        for deadline, turns in due.items():
            if deadline in self.timers and turns:
                self.due[deadline] = turns - 1
            elif deadline in self.timers:
                self._start(self.timers.pop(deadline))
        if not self.loop._ready:
            self.loop.call_soon(bool)  # Or the real turn would sleep.
        _real_run_once(self.loop)

    def _start(self, timer: _Timer) -> None:
        deadline = timer.deadline
        if deadline in self.tied and (deadline.raced or deadline.kind == "timeout"):
            event = f"the {format_duration(deadline.seconds)} timer expires in a tie"
            deadline.injected = self.record.clock.record(deadline.who, deadline.origin, event)
        self.loop._ready.append(timer)


def _control(me: ControlledThread, loop: Any) -> _ControlledLoop:
    attached = me.scheduler.attached
    if loop not in attached:
        attached[loop] = _ControlledLoop(me.scheduler, loop)
    control: _ControlledLoop = attached[loop]
    return control


def _run_once(loop: Any) -> None:
    if me := current():
        _control(me, loop).turn(me)
    else:
        _real_run_once(loop)


def _call_at(
    loop: Any, when: float, callback: Callable[..., object], *args: Any, context: Any = None
) -> Any:
    me = current()
    if me is None or when is None or loop.is_closed():
        return _real_call_at(loop, when, callback, *args, context=context)
    control = _control(me, loop)
    setter = sys._getframe(1)
    if setter.f_code.co_name == "call_later" and setter.f_back is not None:
        setter = setter.f_back
    origin = me.where().overridden()
    # A test that calls `call_later` itself is arranging an event, not bounding a wait.
    delays = setter.f_code.co_name == "sleep" or (
        origin.in_test and me.record.sources.is_users(setter)
    )
    seconds = when - loop.time()
    timer = _Timer(when, callback, args, loop, context)
    timer.control, timer.setter = control, setter
    timer.task = control.tasks.get(asyncio.current_task(loop))  # type: ignore[arg-type]
    timer.deadline = Deadline(
        me.name, origin, seconds, "delay" if delays else "timeout", run=control.expire
    )
    control.timers[timer.deadline] = timer
    if seconds > 0:
        me.log("sets a timer", f" of {format_duration(seconds)}")
        me.record.clock.add(timer.deadline)
    else:
        control.expire([timer.deadline])
    return timer


def _create_future(loop: Any) -> Any:
    return Future(loop=loop) if current() else _real_create_future(loop)


def _create_task(loop: Any, coro: Coroutine[Any, Any, Any], **options: Any) -> Any:
    me = current()
    if me is None or loop.is_closed():
        return _real_create_task(loop, coro, **options)
    if loop.get_task_factory() is None:
        task = Task(coro, loop=loop, **options)
    else:
        task = _real_create_task(loop, coro, **options)
    _control(me, loop).tasks[task] = TaskState(me, task)
    return task


def _run_handle(handle: Any) -> None:
    me = current()
    if me is None:
        return _real_run_handle(handle)
    task = getattr(handle._callback, "__self__", None)
    state = _control(me, handle._loop).tasks.get(task) if isinstance(task, asyncio.Task) else None
    if isinstance(handle, _Timer):
        handle.has_run = True
        if (
            handle.task is not None
            and handle.deadline.injected
            and handle.deadline.kind == "timeout"
        ):
            handle.task.watch_expiry(handle.deadline, handle.setter)
        state = None
    with state.stepping(me) if state else contextlib.nullcontext():
        return _real_run_handle(handle)


def _call_exception_handler(loop: Any, context: dict[str, Any]) -> None:
    me = current()
    in_callback = "handle" in context and "exception" in context
    if me is not None and in_callback and loop.get_exception_handler() is None:
        me.record.end(context["exception"], me.name, me.origin)
    else:
        _real_call_exception_handler(loop, context)
