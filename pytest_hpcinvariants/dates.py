"""Reads a date with its time of day, for the readers of traces and of benchmark results.

dateutil does the parsing. What is added here is that nothing is guessed: neither a missing part,
nor whether 03/04/2025 is in March or in April.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterable

from dateutil import parser

_TIME_OF_DAY = re.compile(r"\d:\d\d|\d(T|(?<=\d{8}) |(?<=-\d\d) )\d{4}")
_YEAR_LAST = re.compile(r"\s*(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d\d|\d{4})\b")
# Spellings that dateutil does not know, or misreads: it takes GMT+2 for two hours behind.
_RESPELLINGS = {
    r"(?:GMT|UTC) ?(?=[-+]\d)": "",
    r"\b([AP])\.\sM\.": r"\1M",
    r"(?:午前|上午|오전) ?([\d:.]+)": r" \1 AM",
    r"(?:午後|下午|오후) ?([\d:.]+)": r" \1 PM",
    r"(\d{4})年(\d+)月(\d+)日": r"\1/\2/\3 ",
    r"(?<=\.\d{4} )(\d\d?)\.(\d\d)\.(\d\d)": r"\1:\2:\3",
    r"(?<=\.\d{4} )(\d\d?)\.(\d\d)$": r"\1:\2",
}
_NO_DATE = datetime.datetime.min


def is_day_first(texts: Iterable[str]) -> bool | None:
    """Whether a file's dates begin with the day, as 31/01/2025 shows. None if none shows it."""
    for match in filter(None, map(_YEAR_LAST.match, texts)):
        first, separator, second, year = match.groups()
        # 25/07/14 shows nothing, since some countries write the year first.
        if separator == "." or (int(first) > 12 and len(year) == 4):
            return True
        if int(first) <= 12 < int(second):
            return False
    return None


def parse_date(text: str, day_first: bool | None = None) -> datetime.datetime:
    """Read "2025-07-10T15:24:11.9Z", "10 Jul 2025 3:24 PM" or, given the order, "10/07/2025 15:24".

    Anything else is a `ValueError` that says what is wrong with it.
    """
    text = text.upper()
    for spelling, usual in _RESPELLINGS.items():
        text = re.sub(spelling, usual, text)
    if not _TIME_OF_DAY.search(text):
        raise ValueError("it is no date with a time of day")
    if year_last := _YEAR_LAST.match(text):
        own_order = is_day_first([text])
        if day_first is None and own_order is None:
            raise ValueError("no date shows whether the day or the month comes first")
        if None not in (day_first, own_order) and day_first != own_order:
            raise ValueError(f"other dates have the {'day' if day_first else 'month'} first")
        day_first = day_first or own_order
    try:
        date = parser.parse(
            text, default=_NO_DATE, dayfirst=bool(year_last and day_first), tzinfos=_zone
        )
    except OverflowError as error:
        raise ValueError(str(error)) from None
    if date.year == _NO_DATE.year:
        raise ValueError("it has no year")
    return date


def _zone(name: str | None, offset: int | None) -> datetime.tzinfo | None:
    if offset is not None:
        return datetime.timezone(datetime.timedelta(seconds=offset))
    if name:
        raise ValueError(f"the name {name} does not say which offset from UTC is meant")
    return None
