"""Puts points in time on one scale of seconds, whether they are numbers, datetimes or text.

A time without a zone cannot be compared with one that has a zone, so each remembers which it was.
"""

from __future__ import annotations

import dataclasses
import datetime
import math
import numbers
import re
from collections.abc import Iterable

from pytest_hpcinvariants.dates import parse_date
from pytest_hpcinvariants.units import format_duration

Time = float | datetime.datetime | str

# Only this many digits: "20250710" and "20250710152350" are no counts of seconds.
_EPOCH_SECONDS = re.compile(r"\d{9,10}(\.\d+)?")
_EXPECTED = 'seconds, a datetime or an ISO 8601 string such as "2025-07-10T15:24:11.9Z"'


@dataclasses.dataclass(frozen=True)
class Moment:
    """A time in seconds. Plain numbers count as zoned: beside a datetime they are epoch seconds."""

    seconds: float
    zoned: bool
    #: Where it came from and how it was written, for messages.
    label: str


def parse_time(value: object, name: str, day_first: bool | None = None) -> Moment:
    """Read a time. `name` labels errors, and `day_first` settles a date such as 03/04/2025."""
    label = f"{name}={value}" if isinstance(value, datetime.datetime) else f"{name}={value!r}"
    if isinstance(value, str):
        value = _from_text(value.strip(), label, day_first)
    if isinstance(value, datetime.datetime):
        zoned = value.utcoffset() is not None
        # Not the local zone: the answer must not depend on where the check runs.
        placed = value if zoned else value.replace(tzinfo=datetime.timezone.utc)
        return Moment(placed.timestamp(), zoned, label)
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{label} is not a time: give {_EXPECTED}")
    if not math.isfinite(value):
        raise ValueError(f"{label} is not a finite time")
    return Moment(float(value), True, label)


def require_one_clock(moments: Iterable[Moment]) -> None:
    """Raise `ValueError` if some of the times have a zone and others have none."""
    by_kind = {moment.zoned: moment for moment in moments}
    if len(by_kind) > 1:
        raise ValueError(
            f"zoned and unzoned times cannot be compared: {by_kind[False].label} has no time "
            f"zone, unlike {by_kind[True].label}. Give a zone with all of them or with none "
            "(a number of seconds counts as zoned)"
        )


def require_in_order(start: Moment, end: Moment) -> None:
    """Raise `ValueError` unless the two can be the start and the end of one run."""
    require_one_clock([start, end])
    if end.seconds < start.seconds:
        raise ValueError(
            f"the end is {format_seconds(start.seconds - end.seconds)} before the start: "
            f"{start.label}, {end.label}"
        )


def format_seconds(seconds: float, limit: float | None = None) -> str:
    """To the millisecond, or finer if that would look the same as `limit`."""
    if abs(seconds) < 1:
        return format_duration(seconds)
    decimals = 6 if limit is not None and abs(seconds - limit) < 1e-3 else 3
    return f"{seconds:,.{decimals}f}".rstrip("0").rstrip(".") + " s"


def _from_text(text: str, label: str, day_first: bool | None) -> datetime.datetime | float:
    if _EPOCH_SECONDS.fullmatch(text):
        return float(text)
    try:
        return parse_date(text, day_first)
    except ValueError as error:
        raise ValueError(f"{label} is not a time ({error}): give {_EXPECTED}") from None
