"""CSV and its relatives, with columns found by name."""

from __future__ import annotations

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator

from pytest_hpcinvariants.bandwidth.traces.source import COLUMNS, Row, TraceFile
from pytest_hpcinvariants.bandwidth.traces.table.cells import decimal_mark, read_number, unit_size

_DELIMITERS = ",;\t| "
_HEADER_LINES = 100
# "start (ms)", "Start [s]", "start_ns"
_NAME_AND_UNIT = re.compile(r"(.*?)\s*[(\[]\s*(.+?)\s*[)\]]|(.*)[_ /]([^_ /]+)")
_UNIT = re.compile(r"[num\u00b5\u03bc]?s|m?sec(ond)?s?|([kmgt]i?)?b|bytes", re.IGNORECASE)
_OTHER_NAMES = {"nbytes": "bytes", "starttime": "start", "endtime": "end"}


@dataclasses.dataclass
class _Header:
    line: int
    delimiter: str
    cells: list[str]
    #: The position of each column that we know, and the unit in its heading.
    columns: dict[str, tuple[int, str | None]]

    def missing(self) -> list[str]:
        have = {*self.columns, *(["end"] if "duration" in self.columns else [])}
        return [column for column in ("start", "end", "bytes") if column not in have]


def recognises(file: TraceFile) -> bool:
    return True


def read(file: TraceFile) -> Iterator[Row]:
    header = _find_header(file)
    _read_units_row(file, header)
    use_duration = "end" not in header.columns or (
        "duration" in file.columns and "end" not in file.columns
    )
    numeric = [
        (column, header.columns[column][0], _column_unit(file, header, column), column == "bytes")
        for column in ("start", "duration" if use_duration else "end", "bytes")
    ]
    mark = file.decimal or decimal_mark(
        file,
        header.delimiter,
        (
            (line, cells[at], size)
            for line, cells in _records(file, header)
            for _, at, _, size in numeric
        ),
    )
    tags = [header.columns.get(column, (None,))[0] for column in ("direction", "rank", "name")]
    for line, cells in _records(file, header):
        values = []
        for column, at, scale, is_size in numeric:
            try:
                values.append(read_number(cells[at], mark, scale, is_size))
            except ValueError as error:
                found = repr(cells[at][:60]) if cells[at] else "empty"
                raise file.error(f"{column} is {found}: {error}", line) from None
        start, end, nbytes = values
        direction, rank, name = (None if at is None else cells[at] for at in tags)
        yield Row(start, start + end if use_duration else end, nbytes, line, direction, rank, name)


def _find_header(file: TraceFile) -> _Header:
    """The first line that names the columns, under whichever delimiter makes it do so."""
    best = None
    for line, text in enumerate(
        itertools.islice(io.StringIO(file.text[: 2**20]), _HEADER_LINES), 1
    ):
        for delimiter in _DELIMITERS:
            reader = csv.reader(
                [text[:65536].lstrip("# ")], delimiter=delimiter, skipinitialspace=True
            )
            cells = [cell.strip() for cell in next(reader, [])]
            header = _Header(line, delimiter, cells, {})
            twice = _match_columns(file, header)
            if header.missing():
                if best is None or _likeness(header) > _likeness(best):
                    best = header
            elif twice:
                raise file.error(twice, line)
            elif absent := [
                name for key, name in file.columns.items() if key not in header.columns
            ]:
                raise file.error(f"the header has no column {absent[0]!r}", line)
            else:
                return header
    if best is None or not file.text.strip():
        raise file.error("it is empty")
    missing = [file.columns.get(column, column) for column in best.missing()]
    raise file.error(
        f"no header names the column{'s' * (len(missing) > 1)} {', '.join(map(repr, missing))}; "
        f"this line has {', '.join(map(repr, best.cells))[:200]}. Add a header, or say which "
        f'column to use, as in columns={{"{best.missing()[0]}": "its name"}}',
        best.line,
    )


def _read_units_row(file: TraceFile, header: _Header) -> None:
    """Take a row such as "ms, ms, KiB" under the names as part of the header."""
    for line, cells in itertools.islice(_records(file, header), 1):
        units = {column: cells[at].strip("()[]- ") for column, (at, _) in header.columns.items()}
        has_units = any(map(_UNIT.fullmatch, units.values())) or not any(units.values())
        if has_units and not re.search(r"\d", "".join(cells)):
            header.line = line
            for column, (at, unit) in header.columns.items():
                header.columns[column] = (at, units[column] or unit)


def _likeness(header: _Header) -> tuple[int, bool]:
    return len(header.columns), len(header.cells) >= 3 and header.delimiter != " "


def _match_columns(file: TraceFile, header: _Header) -> str | None:
    """Fill in `header.columns`, and describe a column that two headings could be."""
    known = {**_OTHER_NAMES, **{column: column for column in COLUMNS}}
    known = {name: column for name, column in known.items() if column not in file.columns}
    known |= {_plain(name): column for column, name in file.columns.items()}
    twice = None
    for position, cell in enumerate(header.cells):
        name, unit = _split_unit(cell)
        column = known.get(_plain(cell)) or (known.get(_plain(name)) if unit else None)
        if column in header.columns:
            twice = (
                f"{header.cells[header.columns[column][0]]!r} and {cell!r} could both be the "
                f"{column} column: rename one, or choose with columns="
            )
        elif column:
            header.columns[column] = (position, unit)
    return twice


def _split_unit(heading: str) -> tuple[str, str | None]:
    match = _NAME_AND_UNIT.fullmatch(heading[:200])
    if match and match[2]:
        return match[1], match[2]
    # After an underscore most words are no unit, as in "start_offset".
    if match and _UNIT.fullmatch(match[4]):
        return match[3], match[4]
    return heading, None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _column_unit(file: TraceFile, header: _Header, column: str) -> float:
    position, unit = header.columns[column]
    given = None if column == "bytes" else file.time_unit
    if unit is None:
        return given or 1.0
    try:
        scale = unit_size(unit, column == "bytes")
    except ValueError as error:
        if given:
            return given
        raise file.error(
            f"in the heading {header.cells[position]!r}, {error}", header.line
        ) from None
    if given not in (None, scale):
        raise file.error(
            f"time_unit contradicts the heading {header.cells[position]!r}", header.line
        )
    return scale


def _records(file: TraceFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row of data, as many cells as the header has."""
    lines = itertools.islice(io.StringIO(file.text), header.line, None)
    reader = csv.reader(
        (line.strip(" \n") + "\n" for line in lines),
        delimiter=header.delimiter,
        skipinitialspace=True,
        strict=True,
    )
    width = len(header.cells)
    line = header.line + 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells[width:]):
                raise file.error(
                    f"the row has {len(cells)} cells and the header {width}: "
                    f"put quotes around a value that holds {header.delimiter!r}",
                    line,
                )
            if any(cells) and cells != header.cells:
                yield line, cells + [""] * (width - len(cells))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise file.error(f"the row cannot be read; is a quote left open? ({error})", line) from None
