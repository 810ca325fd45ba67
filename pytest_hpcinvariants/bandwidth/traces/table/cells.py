"""Numbers as people and spreadsheets write them in a table."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterable

from pytest_hpcinvariants.bandwidth.traces.source import TraceFile
from pytest_hpcinvariants.units import parse_duration, parse_size

_SPACES = " '\u2019\u00a0\u202f\u2009_"
_PLAIN = {mark: re.compile(rf"-?\d+(?:[{mark}]\d*)?") for mark in ".,"}
# With an exponent either mark is a decimal one.
_SCIENTIFIC = re.compile(r"[-+]?\d+[.,]\d+[eE][-+]?\d+")
_NUMBER = {
    mark: re.compile(
        rf"""([-+]?)
        ( [1-9]\d{{0,2}} (?:[{group}]\d\d)* (?:[{group}{_SPACES}]\d{{3}})+  # 1,048,576 or 10,48,576
        | \d+
        | (?=[{mark}]\d) )                                                  # .5
        (?:[{mark}](\d*))? ([eE][-+]?\d+)?
        \s* ([^\W\d_]*)                                                     # a unit""",
        re.VERBOSE,
    )
    for mark, group in (".,", ",.")
}
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?)(?:[.,](\d+))?\s*(Z|[-+][\d:]+)?")


def decimal_mark(file: TraceFile, delimiter: str, cells: Iterable[tuple[int, str, bool]]) -> str:
    """The file's decimal mark, from its numeric cells: (line, text, is it a size?).

    "0,5" settles it; "1,234" does not. If no cell does, the mark that goes with the delimiter
    is taken where the other reading is far-fetched, and anything else is refused.
    """
    usual = "," if delimiter == ";" else "."
    doubt = None
    for line, text, is_size in cells:
        if ("." not in text and "," not in text) or _SCIENTIFIC.fullmatch(text):
            continue
        fitting = [mark for mark in ".," if _NUMBER[mark].fullmatch(text)]
        if len(fitting) == 1:
            return fitting[0]
        if fitting and doubt is None:
            plain = delimiter == "," if is_size else usual in text
            doubt = None if plain else (line, text)
    if doubt:
        raise file.error(
            f"{doubt[1]!r} could have a decimal mark or a thousands separator: "
            'give the decimal mark as decimal="." or decimal=","',
            doubt[0],
        )
    return usual


def read_number(text: str, mark: str, scale: float, is_size: bool) -> float:
    """Bytes or seconds. `scale` is the column's unit, for a cell with none of its own."""
    if _PLAIN[mark].fullmatch(text) or _SCIENTIFIC.fullmatch(text):
        value = _scaled(float(text.replace(",", ".")), scale)
    elif match := _NUMBER[mark].fullmatch(text.replace("\N{MINUS SIGN}", "-")):
        sign, whole, fraction, exponent, unit = (part or "" for part in match.groups())
        digits = "".join(filter(str.isdigit, whole))
        if unit:
            scale = unit_size(unit, is_size)
        value = _scaled(float(f"{sign}0{digits}.{fraction}{exponent}"), scale)
    elif not is_size and (match := _TIMESTAMP.fullmatch(text)):
        zone = re.sub(r"^([-+]\d\d):?(\d\d)?$", lambda m: f"{m[1]}:{m[2] or '00'}", match[3] or "Z")
        moment = datetime.datetime.fromisoformat(match[1] + zone.replace("Z", "+00:00"))
        return moment.timestamp() + float(f"0.{match[2] or 0}")
    elif _NUMBER["," if mark == "." else "."].fullmatch(text):
        raise ValueError(f"the file's decimal mark is {mark!r}, so write all numbers that way")
    else:
        raise ValueError(
            f"give a number of {'bytes' if is_size else 'seconds, or an ISO 8601 time'}"
        )
    if (
        is_size
        and scale == 1
        and value % 1
        and _NUMBER[","].fullmatch(text)
        and _NUMBER["."].fullmatch(text)
    ):
        raise ValueError(f"{mark!r} is the file's decimal mark, so drop the thousands separator")
    return value


def unit_size(unit: str, is_size: bool) -> float:
    """The bytes or seconds in one `unit`."""
    return (parse_size if is_size else parse_duration)(f"1 {unit}", "unit")


def _scaled(value: float, scale: float) -> float:
    # 1e-3 is not exact, and dividing by 1000 gives the float that the file means.
    return value / round(1 / scale) if scale < 1 else value * scale
