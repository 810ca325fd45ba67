"""Cuts a table's text into blocks of lines, and has a library's parser split each into cells.

numpy parses a block of plain numbers all at once. Any other block goes through the `csv` module
row by row, so one odd line costs only its own block the speed, and errors know their line.
"""

from __future__ import annotations

import csv
import dataclasses
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_hpcinvariants.bandwidth.traces.source import TraceFile
from pytest_hpcinvariants.bandwidth.traces.table.header import Header

_BLOCK_CHARACTERS = 2**17
# With no known decimal mark, both are made into something that no number holds.
_MARKS_FOR_NUMPY = {",": (",.", ".,"), None: (",.", "??")}


@dataclasses.dataclass
class Block:
    """Whole rows of a table, beginning at line `first_line` of its file."""

    file: TraceFile
    header: Header
    first_line: int
    text: str

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """The line number and the cells of each row of data. A short row stays short."""
        header, line = self.header, self.first_line
        lines = (each.strip(" \n") + "\n" for each in io.StringIO(self.text))
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        try:
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                if any(cells[len(header.cells) :]):
                    raise self.file.error(
                        f"the row has {len(cells)} cells and the header {len(header.cells)}: "
                        f"put quotes around a value that holds {header.delimiter!r}",
                        line,
                    )
                # Joined files repeat their header, and a table from a chat ends in a code fence.
                if any(cells) and cells != header.cells and cells != ["```"]:
                    yield line, cells
                line = self.first_line + reader.line_num
        except csv.Error as error:
            cause = f"the row cannot be read; is a quote left open? ({error})"
            raise self.file.error(cause, line) from None

    def texts(self, positions: Sequence[int]) -> list[NDArray[Any]]:
        """The line numbers, and then the cells of the columns at these positions."""
        if table := self.table(dict.fromkeys(positions, object), ".", str.strip):
            lines = np.arange(len(table[positions[0]])) + self.first_line
            return [lines, *(table[at] for at in positions)]
        rows = [(line, cells) for line, cells in self.records() if len(cells) > max(positions)]
        columns = (np.array([cells[at] for _, cells in rows], object) for at in positions)
        return [np.array([line for line, _ in rows], np.intp), *columns]

    def table(
        self, types: Mapping[int, Any], mark: str | None, converters: Any = None
    ) -> dict[int, NDArray[Any]] | None:
        """The columns at the positions in `types`, if each line is one row that numpy can parse."""
        delimiter, text = self.header.delimiter, self.text
        if text.count('"') % 2 or (mark == "," == delimiter):
            return None
        if mark != ".":
            before, after = _MARKS_FOR_NUMPY[mark]
            table = str.maketrans(before, after)
            table.pop(ord(delimiter), None)
            text = text.translate(table)
        lines = text.removesuffix("\n").split("\n")
        fields = [(str(at), types.get(at, "U1")) for at in range(len(self.header.cells))]
        options: dict[str, Any] = {"comments": None, "quotechar": '"', "converters": converters}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of a block with no data
                rows = np.loadtxt(
                    lines, fields, delimiter=delimiter.strip(" ") or None, ndmin=1, **options
                )
        except ValueError:
            return None
        return {at: rows[str(at)] for at in types} if len(rows) == len(lines) else None


def split_into_blocks(file: TraceFile, header: Header) -> Iterator[Block]:
    """The text under the header."""
    text, begin, line = file.text, 0, header.line + 1
    for _ in range(header.line):
        begin = text.find("\n", begin) + 1 or len(text)
    # Empty rows at the end stay with the last row of data, so that a total is in the last block.
    filled = len(text.rstrip(f"\n `{header.delimiter}"))
    while begin < len(text):
        end = text.find("\n", begin + _BLOCK_CHARACTERS, filled) + 1 or len(text)
        if text.count('"', begin, end) % 2:
            # A cell in quotes may hold line ends. If it is a stray quote, take all the rest.
            longer = text.find("\n", max(text.find('"', end), end)) + 1 or len(text)
            end = len(text) if text.count('"', begin, longer) % 2 else longer
        yield Block(file, header, line, text[begin:end])
        line += text.count("\n", begin, end)
        begin = end
