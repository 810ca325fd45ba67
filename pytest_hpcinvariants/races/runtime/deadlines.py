"""The virtual clock of one schedule, and the deadlines that are set on it.

Every sleep, timer and timed wait sets a `Deadline`. Time stands still while a thread can run, and
otherwise goes to the next deadline. A schedule may also *inject* a deadline: the clock jumps to
it although threads could still run, as if the machine had been slow.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Literal

from pytest_hpcinvariants.races.runtime.origins import Origin
from pytest_hpcinvariants.races.runtime.timeline import MARK, TimelineRow
from pytest_hpcinvariants.races.search.choices import DEADLINE, Cost
from pytest_hpcinvariants.units import format_duration

#: Deadlines this many nanoseconds apart differ only by rounding.
SAME_INSTANT = 1000
_LONGEST = 1e9

# A jump over earlier deadlines takes them along. At one apiece, a few threads that poll would
# keep a long deadline out of reach; at one in all, `deadlines=1` would not mean one.
_LEAP = Cost(deadlines=2)


@dataclasses.dataclass
class InjectedDeadline:
    """A deadline that the schedule made expire."""

    #: The "file:line" of the wait.
    location: str
    #: The name of the thread, task or simpy process that waited.
    thread: str
    #: Whether the wait had been signalled by the time it returned.
    completed_first: bool = False


@dataclasses.dataclass(eq=False)
class Deadline:
    """The end of a timed wait. A "delay" is meant to run out, and a "timeout" is not."""

    who: str
    origin: Origin
    seconds: float
    kind: Literal["delay", "timeout"]
    #: Whether what it waits for has come.
    signalled: Callable[[], object] = bool
    #: For a timer: its event loop's way to run those that are due together.
    run: Callable[[list[Deadline]], None] | None = None
    when: int = 0
    timed_out: bool = False
    injected: InjectedDeadline | None = None

    @property
    def raced(self) -> bool:
        return not self.origin.in_test

    @property
    def is_safety_net(self) -> bool:
        return self.origin.in_test and self.kind == "timeout"

    def note_completion(self) -> None:
        if self.injected is not None:
            self.injected.completed_first = True


class VirtualClock:
    """Nanoseconds since the schedule began."""

    def __init__(self, rows: list[TimelineRow]) -> None:
        self.now = 0
        #: How much of `now` was injected, which guards do not count.
        self.jumped = 0
        self.moves = 0
        #: Counts readings, and deadlines set or dropped.
        self.uses = 0
        self.pending: list[Deadline] = []
        self.injected: list[InjectedDeadline] = []
        self.reached_deadline = False
        #: Lines of guards that ran out when nothing else could ever have happened.
        self.hung_guards: set[tuple[str, int]] = set()
        self._rows = rows
        self._last_state: object = None

    def add(self, deadline: Deadline) -> None:
        deadline.when = self.now + round(min(deadline.seconds, _LONGEST) * 1e9)
        self.pending.append(deadline)
        self.uses += 1
        self.reached_deadline |= deadline.raced

    def discard(self, deadline: Deadline) -> None:
        if deadline in self.pending:
            self.pending.remove(deadline)
            self.uses += 1

    def injectable(self, running: object) -> tuple[list[Deadline], list[Cost]]:
        """The deadlines that it is worth injecting now, and what each costs."""
        raced = [deadline for deadline in self.pending if not deadline.origin.in_test]
        # If one thread has gone on without touching the clock or a wait, an expiry now would
        # repeat the one of a step ago. Not so for a timer, whose turn of the loop matters.
        state = (running, self.moves, self.uses, [d.signalled() for d in raced])
        repeats, self._last_state = state == self._last_state, state
        if repeats and not any(deadline.run for deadline in raced):
            return [], []
        if len(raced) < 2:
            return raced, [DEADLINE] * len(raced)
        first = min(deadline.when for deadline in raced) + SAME_INSTANT
        return raced, [DEADLINE if deadline.when <= first else _LEAP for deadline in raced]

    def inject(self, target: Deadline) -> None:
        """Jump to a deadline while threads can still run."""
        earlier = [d for d in self.pending if d.raced and d.when < target.when - SAME_INSTANT]
        jump = max(0, target.when - self.now)
        self.jumped += jump
        self._move(jump, postponed=lambda deadline: not deadline.raced)
        for deadline in [*sorted(earlier, key=lambda d: d.when), target]:
            self._inject(deadline)

    def pass_idle_time(self) -> bool:
        """Go to the next deadline, as nothing can run. False if there is none."""
        if not self.pending:
            return False
        instant = min(deadline.when for deadline in self.pending)
        due = [deadline for deadline in self.pending if deadline.when <= instant + SAME_INSTANT]
        # Whatever might still end a wait gets its chance before the wait gives up.
        first = min(due, key=lambda deadline: (deadline.kind == "timeout", deadline.is_safety_net))
        if first.run is not None:
            due = [deadline for deadline in due if deadline.run == first.run]
        elif first.kind == "delay":
            due = [deadline for deadline in due if deadline.kind == "delay" and not deadline.run]
        else:
            due = [first]
        if all(deadline.is_safety_net for deadline in self.pending):
            self.hung_guards.update(deadline.origin[:2] for deadline in due)
        self._move(max(0, max(deadline.when for deadline in due) - self.now))
        self._expire(due)
        return True

    def pass_busy_time(self, nanoseconds: int) -> None:
        """Let time pass under a thread that spins, since it may be waiting for just that."""
        self._move(nanoseconds, postponed=lambda deadline: deadline.is_safety_net)
        for deadline in sorted(self.pending, key=lambda d: d.when):
            if deadline.when > self.now:
                break
            if deadline.kind == "timeout":
                self._inject(deadline)
            else:
                self._expire([deadline])

    def record(self, who: str, origin: Origin, event: str) -> InjectedDeadline:
        """List a deadline as injected, and mark it on the timeline."""
        self.reached_deadline = True
        self.injected.append(InjectedDeadline(str(origin), who))
        self._rows.append(TimelineRow(who, origin, MARK + event))
        return self.injected[-1]

    def _inject(self, deadline: Deadline) -> None:
        noun = "deadline" if deadline.kind == "timeout" else "delay"
        event = "passes before the woken thread runs" if deadline.signalled() else "expires"
        text = f"the {format_duration(deadline.seconds)} {noun} {event}"
        deadline.injected = self.record(deadline.who, deadline.origin, text)
        self._expire([deadline])

    def _expire(self, deadlines: list[Deadline]) -> None:
        for deadline in deadlines:
            self.pending.remove(deadline)
            deadline.timed_out = not deadline.signalled()
        if deadlines[0].run is not None:
            deadlines[0].run(deadlines)

    def _move(self, nanoseconds: int, postponed: Callable[[Deadline], bool] | None = None) -> None:
        self.now += nanoseconds
        self.moves += 1
        if postponed is not None:
            for deadline in filter(postponed, self.pending):
                deadline.when += nanoseconds
