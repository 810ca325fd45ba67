"""Whether a schedule passed, timed out honestly or failed, and the words for a failure."""

from __future__ import annotations

import dataclasses
import linecache
import re
import traceback
from collections.abc import Iterator
from types import TracebackType

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.races.runtime import timeline
from pytest_hpcinvariants.races.runtime.record import (
    Halt,
    RaisedError,
    ScheduleRecord,
    WaitingThread,
)
from pytest_hpcinvariants.wording import plural

Allowed = tuple[type[BaseException], ...]

_MAX_WAITING = 12
_TIMEOUT = re.compile(r"Timed?[Oo]ut|Deadline|^(Empty|Full|BrokenBarrierError)$")


@dataclasses.dataclass
class ScheduleFailure:
    finding: Finding
    #: The user's exception, if there is one.
    error: BaseException | None = None
    #: Where a debugger should open.
    traceback: TracebackType | None = None
    #: The test fails as it stands, with no help from the schedule.
    is_ordinary: bool = False


@dataclasses.dataclass
class Judgement:
    """The first thing that went wrong and is not forgiven, if any."""

    cause: RaisedError | Halt | None = None
    timed_out: bool = False


def judge(record: ScheduleRecord, allow: Allowed) -> Judgement:
    judgement = Judgement()
    for raised, handled in [(raised, raised.handled()) for raised in record.errors]:
        for error in _leaves(raised.error):
            origin = record.sources.of_error(error) or raised.origin
            # A guard that ran out in a deadlock raises a timeout too, but not an honest one.
            hung = origin[:2] in record.clock.hung_guards
            if raised.after_injection and isinstance(error, allow) and not hung:
                judgement.timed_out = True
            elif not handled and not (judgement.timed_out and origin.in_test):
                judgement.cause = dataclasses.replace(raised, error=error, origin=origin)
                return judgement
    if record.halt is not None and not (judgement.timed_out and record.halt.rule == "deadlock"):
        judgement.cause = record.halt
    return judgement


def explain(
    record: ScheduleRecord, cause: RaisedError | Halt, allow: Allowed, replay: str
) -> ScheduleFailure:
    rows = record.rows[: cause.rows if isinstance(cause, RaisedError) else record.rows_at_halt]
    marks = sum(row.action.startswith(timeline.MARK) for row in rows)
    schedule = (
        f"with {plural(marks, 'deadline')} injected "
        f"and {plural(record.choices.spent.preemptions, 'preemption')}"
    )
    story = [timeline.draw(rows)] if rows else []
    if isinstance(cause, RaisedError):
        what = "".join(traceback.format_exception_only(cause.error)).rstrip()
        where = f"Raised in {cause.who} at {cause.origin}, {schedule}:"
        message = "\n\n".join([what, where, *story, *_allow_advice(cause, allow), replay])
        finding = Finding("deadline-race", message, location=str(cause.origin))
        is_ordinary = not marks and not record.choices.taken.departures
        return ScheduleFailure(finding, cause.error, cause.error.__traceback__, is_ordinary)
    lines = [_describe(record, waiting) for waiting in cause.waiting[:_MAX_WAITING]]
    if len(cause.waiting) > _MAX_WAITING:
        lines.append(f"  and {len(cause.waiting) - _MAX_WAITING} more")
    story = [f"How it got there, {schedule}:", *story] if story else []
    parts = [f"{cause.reason}:", "\n".join(lines), cause.advice, *story, replay]
    places = [(w, o) for w in cause.waiting if (o := record.sources.last_of(w.stack))]
    if cause.rule == "deadlock":  # A test that joins a stuck thread is only the second victim.
        places.sort(key=lambda place: place[1].in_test)
    location = str(places[0][1]) if places else None
    stack = places[0][0].stack if places else []
    finding = Finding(cause.rule, "\n\n".join(filter(None, parts)), location=location)
    return ScheduleFailure(finding, traceback=record.sources.traceback(stack))


def _allow_advice(raised: RaisedError, allow: Allowed) -> list[str]:
    """Only for what looks like a timeout: allowing any other error would hide the bug."""
    kind = type(raised.error)
    if raised.after_injection and not issubclass(kind, allow) and _TIMEOUT.search(kind.__name__):
        return [f"If that is an honest timeout, add {kind.__name__} to the marker's allow=."]
    return []


def _describe(record: ScheduleRecord, waiting: WaitingThread) -> str:
    origin = record.sources.last_of(waiting.stack)
    if origin is None:
        return f"  {waiting.who} {waiting.what}"
    source = linecache.getline(origin.file, origin.line).strip()
    return f"  {waiting.who} {waiting.what}, at {origin}: {source}"


def _leaves(error: BaseException) -> Iterator[BaseException]:
    """The exceptions of a group, and the original of which simpy raises a copy."""
    cause = error.__cause__
    if type(error).__name__ in ("ExceptionGroup", "BaseExceptionGroup"):
        for member in getattr(error, "exceptions", ()):
            yield from _leaves(member)
    elif cause is not None and type(cause) is type(error) and repr(cause) == repr(error):
        yield from _leaves(cause)
    else:
        yield error
