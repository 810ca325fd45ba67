"""Finds, among many pending buffers, those that share a byte with a given one."""

from __future__ import annotations

import bisect
import collections
import itertools
import math
from collections.abc import Iterator

from pytest_hpcinvariants.sanitizer.state.operations import Operation
from pytest_hpcinvariants.sanitizer.state.regions import Region

_FEW = 8
_MAX_CELL_BYTES = 1 << 12
_MAX_COUNTED_BYTES = 1 << 20

Use = tuple[Region, Operation]


class ByAddress:
    """While there are few buffers it tries each, and only then it builds an index."""

    def __init__(self) -> None:
        self.uses: dict[Use, None] = {}
        self._index: _AddressIndex | None = None

    def add(self, use: Use) -> None:
        self.uses[use] = None
        if self._index is not None:
            self._index.add(use)
        elif len(self.uses) > _FEW:
            self._index = _AddressIndex()
            for each in self.uses:
                self._index.add(each)

    def remove(self, use: Use) -> None:
        if self.uses.pop(use, True) is None and self._index is not None:
            self._index.remove(use)
            self._index = self._index if self.uses else None

    def overlapping(self, region: Region) -> list[Use]:
        near = self.uses if self._index is None else self._index.near(region)
        low, high = region.low, region.high
        return [u for u in near if u[0].low < high and low < u[0].high and region.overlaps(u[0])]


class _AddressIndex:
    """Keeps buffers sorted by address, with a list for each order of magnitude of their length.

    That does not help with the columns of a matrix, which all cover the same stretch. For buffers
    with gaps it counts the users of each cell of memory instead.
    """

    def __init__(self) -> None:
        self._sorted: dict[int, list[tuple[int, int, Use]]] = collections.defaultdict(list)
        self._serials = itertools.count()
        self._serial_of: dict[Use, int] = {}
        self._with_gaps: dict[Use, None] = {}
        self._cell_bytes = _MAX_CELL_BYTES
        self._users = collections.Counter[int]()

    def add(self, use: Use) -> None:
        region = use[0]
        if region.footprint.pieces is None or region.nbytes > _MAX_COUNTED_BYTES:
            self._serial_of[use] = serial = next(self._serials)
            bisect.insort(self._sorted[_magnitude(region)], (region.low, serial, use))
            return
        cell_bytes = math.gcd(self._cell_bytes, *itertools.chain.from_iterable(region.spans()))
        if cell_bytes != self._cell_bytes:
            self._cell_bytes = cell_bytes
            self._users = collections.Counter(c for r, _ in self._with_gaps for c in self._cells(r))
        self._with_gaps[use] = None
        self._users.update(self._cells(region))

    def remove(self, use: Use) -> None:
        region = use[0]
        if use in self._with_gaps:
            del self._with_gaps[use]
            self._users.subtract(self._cells(region))
        else:
            entries = self._sorted[_magnitude(region)]
            del entries[bisect.bisect_left(entries, (region.low, self._serial_of.pop(use)))]

    def near(self, region: Region) -> Iterator[Use]:
        """All that overlap it, and perhaps some more."""
        for magnitude, entries in self._sorted.items():
            first = bisect.bisect_left(entries, (region.low - (1 << magnitude),))
            last = bisect.bisect_left(entries, (region.high,))
            yield from (use for _, _, use in entries[first:last])
        is_large = region.nbytes > _MAX_COUNTED_BYTES
        if self._with_gaps and (is_large or any(map(self._users.get, self._cells(region)))):
            yield from self._with_gaps

    def _cells(self, region: Region) -> Iterator[int]:
        size = self._cell_bytes
        ranges = (range(low // size, -(-high // size)) for low, high in region.spans())
        return itertools.chain.from_iterable(ranges)


def _magnitude(region: Region) -> int:
    return (region.high - region.low).bit_length()
