"""Tells the rows of a table that are no transfers from transfers that are damaged.

A profiler lists kernels, which have no size, among its copies, and a spreadsheet adds a total.
Both are passed over. But so would be a transfer that lost its size or is called "total", and
a trace with transfers missing may pass a ceiling that it breaks.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from pytest_hpcinvariants.bandwidth.traces.table.blocks import Block
from pytest_hpcinvariants.bandwidth.traces.table.header import Header
from pytest_hpcinvariants.bandwidth.windows import Floats

TOTAL = re.compile(
    r"(grand )?(totals?|totale|totaal|sum|summe|gesamt\w*|somme|合计|合計|итого)\b:?", re.I
)
#: How a profiler writes that an event has no size.
NO_SIZE = ("", "-")

_NSIGHT_COPY = "[CUDA memcpy"
# Anything with a letter in it, other than a number such as 1e6 or 0xff.
_WORD = re.compile(r"(?![-+.,\d]+e[-+]?\d+$|0x).*[^\W\d_]", re.IGNORECASE | re.DOTALL)


def kind_columns(header: Header) -> list[int]:
    """The columns that could say what else than a transfer a row is. A name is the likeliest."""
    about_transfers = {at for column, (at, _) in header.columns.items() if column != "name"}
    return [at for at, cell in enumerate(header.cells) if cell and at not in about_transfers]


def refuse_lost_sizes(header: Header, blocks: Sequence[Block]) -> None:
    """A row with no size needs a word, such as a kernel's name, that no row with a size has."""
    positions = kind_columns(header)
    start_at, size_at = (header.columns[name][0] for name in ("start", "bytes"))
    with_size: list[set[str]] = [set() for _ in positions]
    first_without: dict[tuple[str, ...], int] = {}
    for block in blocks:
        lines, starts, sizes, *columns = block.texts([start_at, size_at, *positions])
        has_size = (sizes != NO_SIZE[0]) & (sizes != NO_SIZE[1])
        for seen, column in zip(with_size, columns, strict=True):
            seen.update(column[has_size])
        lacks_size = ~has_size & (starts != "")  # A row of bare delimiters is no event.
        kinds = zip(*(column[lacks_size][::-1] for column in columns), strict=True)
        first_without = dict(zip(kinds, lines[lacks_size][::-1], strict=True)) | first_without
    lost = [
        int(line)
        for kind, line in first_without.items()
        if any(cell.startswith(_NSIGHT_COPY) for cell in kind)
        or not any(
            cell not in seen and _WORD.match(cell)
            for cell, seen in zip(kind, with_size, strict=True)
        )
    ]
    if lost:
        raise blocks[0].file.error(
            "bytes is empty, and no name tells this row from those that have a size: "
            "give a number of bytes, or take the row out",
            min(lost),
        )


def is_total_with_times(last: Block, line: int, nbytes: Floats) -> bool:
    """For a last row that reads as a transfer: True if it is labelled a total, and adds up."""
    records = list(last.records())
    if not records or records[-1][0] != line:
        return False
    label = next(filter(TOTAL.match, records[-1][1]), None)
    if label is None or any(label in cells for _, cells in records[:-1]):
        return False
    # The sizes may each have been rounded.
    if math.isclose(nbytes[-1], nbytes[:-1].sum(), rel_tol=0.01):
        return True
    if label.lower().rstrip(":") in ("total", "totals", "grand total"):
        cause = f"the row is called {label!r}, but its size is not the sum of the others"
        raise last.file.error(f"{cause}: take it out, or rename it if it is a transfer", int(line))
    return False
