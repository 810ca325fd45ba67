"""Reads transfers from trace files.

A format is a module with `recognises(file)` and `read(file)`, listed in `_FORMATS`. Opening,
unpacking, size limits, validation and selection are shared.
"""

from __future__ import annotations

import array
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pytest_hpcinvariants.bandwidth.traces import chrome, darshan_dxt, fio, table
from pytest_hpcinvariants.bandwidth.traces.source import Row, TraceFile
from pytest_hpcinvariants.bandwidth.transfers import Transfers, problem_with

MAX_TRANSFERS = 10_000_000

# Asked in this order. A table is last, since it takes whatever is left.
_FORMATS = {"darshan": darshan_dxt, "chrome": chrome, "fio": fio, "csv": table}


def read_trace(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    direction: str | Collection[str] | None = None,
    rank: int | Collection[int] | None = None,
    name: str | Collection[str] | None = None,
    columns: Mapping[str, str] | None = None,
    time_unit: str | None = None,
    decimal: str | None = None,
) -> Transfers:
    """Read a CSV file, a fio latency log, Chrome or Kineto JSON, or a Darshan log with DXT.

    The content tells the format, unless `format` is "csv", "fio", "chrome" or "darshan".
    `direction`, `rank` and `name` (any part of an event's name) each select by one value or
    several, in any letter case. `columns` gives other names for the columns, as in
    `{"bytes": "size"}`. `time_unit` and `decimal` ("." or ",") say how a CSV writes its numbers.
    A file that is wrong or ambiguous raises `ValueError`, with the line and the cause.
    """
    if format is not None and format not in _FORMATS:
        raise ValueError(f"format={format!r} is unknown: give one of {', '.join(_FORMATS)}")
    file = TraceFile(path, columns or {}, time_unit, decimal)
    format = format or next(key for key, reader in _FORMATS.items() if reader.recognises(file))
    if format != "csv" and (time_unit or decimal):
        raise file.error(f"time_unit and decimal are for CSV, and this is a {format} trace")

    given = {"direction": direction, "rank": rank, "name": name}
    wanted = {field: _choices(value) for field, value in given.items() if value is not None}
    start, end, nbytes = (array.array("d") for _ in range(3))
    labels: list[str] = []
    for row in _selected(file, _FORMATS[format].read(file), wanted):
        if problem := problem_with(row.nbytes, row.start, row.end):
            raise file.error(problem, row.place)
        if len(labels) == MAX_TRANSFERS:
            raise file.error(f"it has more than {MAX_TRANSFERS:,} transfers: select fewer")
        start.append(row.start)
        end.append(row.end)
        nbytes.append(row.nbytes)
        labels.append(f"{file.name}{':' if isinstance(row.place, int) else ', '}{row.place}")
    return Transfers(
        start, end, nbytes, resolution=file.resolution, labels=labels, origin=file.origin
    )


def _choices(value: Any) -> set[str]:
    several = isinstance(value, Collection) and not isinstance(value, str)
    return {str(choice).casefold() for choice in (value if several else [value])}


def _selected(file: TraceFile, rows: Iterable[Row], wanted: dict[str, set[str]]) -> Iterator[Row]:
    present: dict[str, set[str]] = {field: set() for field in wanted}
    found = False
    for row in rows:
        keep = row.only_by is None or row.only_by in wanted
        for field, choices in wanted.items():
            if (value := getattr(row, field)) is None:
                keep = False
                continue
            present[field].add(text := str(value))
            text = text.casefold()
            keep &= any(part in text for part in choices) if field == "name" else text in choices
        if keep:
            found = True
            yield row
    if not found:
        facts = [_describe(field, values) for field, values in present.items()]
        raise file.error(
            f"no transfer matches the selection: {'; '.join(facts)}"
            if facts
            else "it holds no transfer"
        )


def _describe(field: str, values: set[str]) -> str:
    if not values:
        return f"none has a {field}"
    listed = ", ".join(map(repr, sorted(values)[:10]))
    return f"its {field}s are {listed}{', ...' if len(values) > 10 else ''}"
