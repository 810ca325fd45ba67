"""Sets of bytes, as offsets from some address."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Offsets = NDArray[np.int64]

MAX_PIECES = 1 << 20


class Footprint:
    """`nbytes` bytes between `low` and `high`.

    `pieces` has the starts and lengths, in the order in which MPI sends them. It is None for
    a dense footprint, which needs none, and for one that is not `exact`.
    """

    def __init__(
        self,
        low: int,
        high: int,
        nbytes: int,
        pieces: tuple[Offsets, Offsets] | None = None,
        exact: bool = True,
    ) -> None:
        self.low, self.high, self.nbytes = low, high, nbytes
        self.pieces = pieces
        self.exact = exact
        self.dense = exact and pieces is None

    @classmethod
    def of_pieces(cls, starts: Offsets, lengths: Offsets) -> Footprint:
        ends = starts + lengths
        is_first = np.concatenate([[True], starts[1:] != ends[:-1]])
        starts, lengths = starts[is_first], np.add.reduceat(lengths, np.flatnonzero(is_first))
        pieces = (starts, lengths) if len(starts) > 1 else None
        return cls(int(starts.min()), int(ends.max()), int(lengths.sum()), pieces)

    @classmethod
    def joined(cls, parts: Sequence[Footprint]) -> Footprint:
        parts = [part for part in parts if part.nbytes]
        if not parts:
            return EMPTY
        if all(part.exact for part in parts):
            starts, lengths = zip(*(part._all_pieces() for part in parts), strict=True)
            return cls.of_pieces(np.concatenate(starts), np.concatenate(lengths))
        low, high = min(part.low for part in parts), max(part.high for part in parts)
        return cls(low, high, sum(part.nbytes for part in parts), exact=False)

    def tiled(self, extent: int, offsets: object, counts: object) -> Footprint:
        """At each of the byte `offsets`, that many copies of this footprint, `extent` apart."""
        at, many = np.broadcast_arrays(np.array(offsets, np.int64), np.array(counts, np.int64))
        at, many = at[many > 0], many[many > 0]
        total = int(many.sum())
        if not total or not self.nbytes:
            return EMPTY
        if self.dense and self.nbytes == extent:
            return self.of_pieces(at + self.low, many * extent)
        starts, lengths = self._all_pieces()
        if not self.exact or total * len(starts) > MAX_PIECES:
            ends = np.concatenate([at, at + (many - 1) * extent])
            low, high = int(ends.min()) + self.low, int(ends.max()) + self.high
            return Footprint(low, high, total * self.nbytes, exact=False)
        copies = np.repeat(at, many) + _counting(many) * extent
        return self.of_pieces(np.add.outer(copies, starts).ravel(), np.tile(lengths, total))

    @functools.cached_property
    def spans(self) -> tuple[Offsets, Offsets]:
        """The starts and ends of the bytes covered, in rising order and without overlap."""
        starts, lengths = self._all_pieces()
        order = np.argsort(starts, kind="stable")
        starts, ends = starts[order], np.maximum.accumulate((starts + lengths)[order])
        is_gap = starts[1:] > ends[:-1]
        return starts[np.append(True, is_gap)], ends[np.append(is_gap, True)]

    def spans_at(self, origin: int) -> list[tuple[int, int]]:
        """`spans` as pairs of positions, counted from `origin`. Empty unless they are exact."""
        if self.dense:
            return [(origin + self.low, origin + self.high)] if self.nbytes else []
        if not self.exact:
            return []
        starts, ends = ((each + origin).tolist() for each in self.spans)
        return list(zip(starts, ends, strict=True))

    @functools.cached_property
    def overlaps_itself(self) -> bool:
        return self.pieces is not None and int((self.spans[1] - self.spans[0]).sum()) < self.nbytes

    def overlaps(self, other: Footprint, shift: int) -> bool:
        """Whether a byte is certainly shared with `other`, whose origin is `shift` from ours."""
        if max(self.low, other.low + shift) >= min(self.high, other.high + shift):
            return False
        if not (self.exact and other.exact):
            return False
        if self.dense and other.dense:
            return True
        (starts, ends), (other_starts, other_ends) = self.spans, other.spans
        first_ending_later = np.searchsorted(ends, other_starts + shift, "right")
        return bool((first_ending_later < np.searchsorted(starts, other_ends + shift)).any())

    @functools.cached_property
    def cells(self) -> tuple[int, Offsets]:
        """A width that divides every piece, and where each cell of that width is, from `low`."""
        starts, lengths = self._all_pieces()
        width = int(np.gcd.reduce(lengths))
        many = lengths // width
        return width, np.repeat(starts - self.low, many) + _counting(many) * width

    def _all_pieces(self) -> tuple[Offsets, Offsets]:
        return self.pieces or (np.array([self.low]), np.array([self.nbytes]))


EMPTY = Footprint(0, 0, 0)


def _counting(counts: Offsets) -> Offsets:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
