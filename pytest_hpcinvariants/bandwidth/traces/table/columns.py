"""Works out the units of a table's times and sizes, and refuses those that are in doubt.

Milliseconds that are taken for seconds make every transfer look slow, so the trace would pass any
ceiling. A column with no unit is in seconds only while nothing in the file speaks against that.
"""

from __future__ import annotations

import dataclasses
import re

import numpy as np

from pytest_hpcinvariants.bandwidth.traces.source import TraceFile
from pytest_hpcinvariants.bandwidth.traces.table.cells import Column, is_date, own_unit, unit_size
from pytest_hpcinvariants.bandwidth.traces.table.header import Header
from pytest_hpcinvariants.bandwidth.windows import Floats

_DAY = 86400.0
# Seconds since 1970 and a spreadsheet's day numbers, from about the year 2000 to 2100.
_EPOCH_SECONDS, _SPREADSHEET_DAYS = (1e9, 4.2e9), (36526, 73050)
# As seconds, this is past the year 5000.
_TOO_LATE = 1e11


@dataclasses.dataclass
class Columns:
    """The three numeric columns. `until` is the end or the duration."""

    start: Column
    until: Column
    size: Column
    #: Whole seconds that have been taken off all times, to keep the nanoseconds since 1970 exact.
    origin: int = 0

    def all(self) -> tuple[Column, Column, Column]:
        return self.start, self.until, self.size


def numeric_columns(file: TraceFile, header: Header, first_row: list[str]) -> Columns:
    """The columns to read, with the units that their headings, the user or the first row give."""
    given = file.options.columns
    has_duration = "end" not in header.columns or ("duration" in given and "end" not in given)
    names = "start", "duration" if has_duration else "end", "bytes"
    start, until, size = (_column(file, header, name, first_row) for name in names)
    columns = Columns(start, until, size)
    if file.options.time_unit and all(header.columns[each.name][1] for each in (start, until)):
        for each in (start, until):
            if each.scale != file.options.time_unit:
                cause = f"time_unit contradicts the heading {header.cells[each.position]!r}"
                raise file.error(cause, header.line)
    if start.scale < 1 and re.fullmatch(r"\d{16,19}", first := first_row[start.position]):
        # Epoch microseconds still fit a float.
        columns.origin = int(first) // round(1 / start.scale) if int(first) > 2**53 else 0
        start.origin, until.origin = columns.origin, 0 if has_duration else columns.origin
    return columns


def refuse_doubtful_units(file: TraceFile, columns: Columns, start: Floats, until: Floats) -> None:
    """Raise `ValueError` if a column that was read as seconds may well be something else."""
    pairs = (columns.start, start, columns.until), (columns.until, until, columns.start)
    for column, times, other in pairs:
        if column.stated or not len(times) or not np.isfinite(times).all():
            continue
        if other.stated not in (None, 1) and not _must_be_seconds(column, other, start, until):
            unit, cause = "ms", f"{other.name} has a unit, but {column.name} has none"
        elif column.name != "duration" and (latest := times.max()) >= _TOO_LATE:
            unit = "ms" if latest < 1e14 else "us" if latest < 1e17 else "ns"
            cause = f"{column.name} reaches {latest:.0f}, which looks like {unit} since 1970"
        elif column.name != "duration" and _are_spreadsheet_days(times):
            unit, cause = "d", f"{column.name} looks like a spreadsheet's day numbers"
        else:
            continue
        raise file.error(
            f'{cause}: put its unit in the heading, as in "{column.name} ({unit})", '
            f'or give it as in time_unit="{unit}"'
        )


def resolution_of(columns: Columns) -> float:
    """A spreadsheet writes a day number with 15 digits."""
    return 1e-10 * _DAY if columns.start.scale == _DAY else 0.0


def _column(file: TraceFile, header: Header, name: str, first_row: list[str]) -> Column:
    position, unit = header.columns[name]
    is_size, cell = name == "bytes", first_row[position]
    scale = None if is_size else file.options.time_unit
    try:
        scale = unit_size(unit, is_size) if unit else scale
    except ValueError as error:
        if scale is None:
            cause = f"in the heading {header.cells[position]!r}, {error}"
            raise file.error(cause, header.line) from None
    stated = scale or (None if is_size else 1.0 if is_date(cell) else own_unit(cell))
    return Column(name, position, scale or 1.0, stated)


def _must_be_seconds(column: Column, other: Column, start: Floats, until: Floats) -> bool:
    """True if the column's values rule the other column's unit out."""
    scale = other.stated or 1.0
    if other.name == "duration":
        return bool(_EPOCH_SECONDS[0] < start.min() < _EPOCH_SECONDS[1])
    if column.name == "duration":
        return False
    as_other = (start * scale, until) if column.name == "start" else (start, until * scale)
    return bool((start <= until).all() and (as_other[0] > as_other[1] * (1 + 1e-12)).any())


def _are_spreadsheet_days(times: Floats) -> bool:
    """Their fractions are long, yet as days they are all round milliseconds."""
    if not _SPREADSHEET_DAYS[0] < times.min() <= times.max() < _SPREADSHEET_DAYS[1]:
        return False
    milliseconds = times % 1 * _DAY * 1000
    is_round = abs(milliseconds - milliseconds.round()) < 0.005
    return bool(is_round.all() and (abs(times - times.round(7)) > 5e-11).any())
