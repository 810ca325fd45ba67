"""Keeps what happened in one schedule: its steps, its exceptions, and why it was halted.

The scheduler and the back ends write the record, and `judging` reads it afterwards.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from types import FrameType

from pytest_hpcinvariants.races.runtime.deadlines import VirtualClock
from pytest_hpcinvariants.races.runtime.origins import Origin, Sources
from pytest_hpcinvariants.races.runtime.timeline import TimelineRow
from pytest_hpcinvariants.races.search.choices import Choices, Cost


@dataclasses.dataclass
class RaisedError:
    """An exception that ended a thread, a task or the test."""

    error: BaseException
    who: str
    #: Stands in where the traceback has no line of the user's.
    origin: Origin
    after_injection: bool
    rows: int
    #: Asked once the schedule is over: did anyone collect the exception?
    handled: Callable[[], bool]


@dataclasses.dataclass
class WaitingThread:
    """Where a thread or task stood when the schedule was halted."""

    who: str
    stack: list[tuple[FrameType, int]]
    what: str


@dataclasses.dataclass
class Halt:
    """Why a schedule could not go on."""

    rule: str
    reason: str
    waiting: Sequence[WaitingThread] = ()
    advice: str = ""


class ScheduleRecord:
    """Closed at a halt: the unwinding that follows is no part of the schedule."""

    def __init__(self, choices: Choices, sources: Sources) -> None:
        self.choices = choices
        self.sources = sources
        self.rows: list[TimelineRow] = []
        self.clock = VirtualClock(self.rows)
        self.errors: list[RaisedError] = []
        self.halt: Halt | None = None
        self.rows_at_halt = 0
        self.steps = 0.0
        #: Hashes for objects that end up in sets, whose order must not hang on addresses.
        self.serials = itertools.count()
        self._names: set[str] = set()

    def log(self, who: str, origin: Origin, action: str, detail: str = "") -> None:
        """Add a step. Names, lines and `detail` may change without making it another step."""
        if self.halt is None:
            self.rows.append(TimelineRow(who, origin, action + detail))
            self.choices.note(origin.function + action)

    def choose(self, costs: Sequence[Cost]) -> int:
        if len(costs) == 1 or self.halt is not None:
            return 0
        return self.choices.choose(costs, self.rows[-1] if self.rows else None)

    def end(
        self, error: BaseException, who: str, origin: Origin, handled: Callable[[], bool] = bool
    ) -> None:
        if self.halt is None:
            # Raised again by whoever awaited the task, it still belongs to the task.
            if earlier := [raised for raised in self.errors if raised.error is error]:
                who = earlier[0].who
            else:
                action = f"raises {type(error).__name__}"
                self.log(who, self.sources.of_error(error) or origin, action)
            injected = bool(self.clock.injected)
            self.errors.append(RaisedError(error, who, origin, injected, len(self.rows), handled))

    def close(self, halt: Halt) -> None:
        if self.halt is None:
            self.halt, self.rows_at_halt = halt, len(self.rows)

    def unique_name(self, wanted: str) -> str:
        numbered = (f"{wanted} #{number}" for number in itertools.count(2))
        name = next(n for n in itertools.chain([wanted], numbered) if n not in self._names)
        self._names.add(name)
        return name
