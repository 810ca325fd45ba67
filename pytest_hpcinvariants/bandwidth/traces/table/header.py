"""Finds a table's header among its first lines, and with it the delimiter and the columns."""

from __future__ import annotations

import csv
import dataclasses
import io
import itertools
import re

from pytest_hpcinvariants.bandwidth.traces.source import COLUMNS, HEADER_LINES, TraceFile

_DELIMITERS = ",;\t| "
# "start (ms)", "Start [s]", "start_ns"
_NAME_AND_UNIT = re.compile(r"(.*?)\s*[(\[]\s*(.+?)\s*[)\]]|(.*)[_ /]([^_ /]+)")
_UNIT = re.compile(
    r"[num\u00b5\u03bc]?s|([num]|nano|micro|milli)?sec(ond)?s?|([kmgt]i?)?b|bytes", re.IGNORECASE
)
_OTHER_NAMES = {"nbytes": "bytes", "starttime": "start", "endtime": "end"}


@dataclasses.dataclass
class Header:
    """`line` is the last line before the data."""

    line: int
    delimiter: str
    cells: list[str]
    #: The position of each column that we know, and the unit in its heading.
    columns: dict[str, tuple[int, str | None]]

    def missing(self) -> list[str]:
        """The columns that a trace needs and this line does not name."""
        have = {*self.columns, *(["end"] if "duration" in self.columns else [])}
        return [column for column in ("start", "end", "bytes") if column not in have]

    def take_units_row(self, line: int, cells: list[str]) -> None:
        """If the first row is one such as "ms, ms, KiB", make it part of the header."""
        units = {column: cells[at].strip("()[]- ") for column, (at, _) in self.columns.items()}
        has_units = any(map(_UNIT.fullmatch, units.values())) or not any(units.values())
        if has_units and not re.search(r"\d", "".join(cells)):
            self.line = line
            for column, (at, unit) in self.columns.items():
                self.columns[column] = (at, units[column] or unit)


def find_header(file: TraceFile) -> Header:
    """The first line that names the columns, under whichever delimiter makes it do so."""
    best, given = None, file.options.columns
    first_lines = itertools.islice(io.StringIO(file.text[: 2**20]), HEADER_LINES)
    for (line, text), delimiter in itertools.product(enumerate(first_lines, 1), _DELIMITERS):
        reader = csv.reader([text[:65536].lstrip("# ")], delimiter=delimiter, skipinitialspace=True)
        header = Header(line, delimiter, [cell.strip() for cell in next(reader, [])], {})
        twice = _match_columns(file, header)
        if header.missing():
            best = max(best or header, header, key=_likeness)
        elif twice:
            raise file.error(twice, line)
        elif absent := [name for key, name in given.items() if key not in header.columns]:
            raise file.error(f"the header has no column {absent[0]!r}", line)
        else:
            return header
    if best is None or file.text.isspace():
        raise file.error("it is empty")
    missing = [given.get(column, column) for column in best.missing()]
    raise file.error(
        f"no header names the column{'s' * (len(missing) > 1)} {', '.join(map(repr, missing))}; "
        f"this line has {', '.join(map(repr, best.cells))[:200]}. Add a header, or say which "
        f'column to use, as in columns={{"{best.missing()[0]}": "its name"}}',
        best.line,
    )


def _likeness(header: Header) -> tuple[int, bool]:
    return len(header.columns), len(header.cells) >= 3 and header.delimiter != " "


def _match_columns(file: TraceFile, header: Header) -> str | None:
    """Fill in `header.columns`, and describe a column that two headings could be."""
    given = file.options.columns
    known = {**_OTHER_NAMES, **{column: column for column in COLUMNS}}
    known = {name: column for name, column in known.items() if column not in given}
    known |= {_plain(name): column for column, name in given.items()}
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
