"""One rank's part of a global array: its items, and the place that `part=` gives them.

The global shape is known only once all ranks have said how far their parts reach. So a `FieldPart`
is made in two steps: from the index, and then `place`d in the shape.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from pytest_hpcinvariants.buffers.blocks import Box
from pytest_hpcinvariants.buffers.memory import Array

__tracebackhide__ = True

#: What a part takes of one axis.
Taken = slice | Array
#: For each axis the first index and one past the last, of a part that is one solid block.
Bounds = tuple[tuple[int, int], ...]


class FieldPart:
    """The items `array`, which are `whole[index]`. It must not be empty."""

    def __init__(self, array: Array, index: Any) -> None:
        self._given_shape = array.shape
        entries = _one_entry_an_axis(index, array.ndim)
        # An integer drops its axis from the part, and we put it back.
        self._array = array[tuple(None if isinstance(e, int) else slice(None) for e in entries)]
        self._entries: list[Taken] = [
            slice(entry, entry + 1 or None) if isinstance(entry, int) else entry
            for entry in entries
        ]
        #: For each axis the global indices in ascending order, and where the array has them.
        self._axes: list[tuple[range | Array, Array | None]] = []

    def reach(self) -> tuple[int, ...]:
        """The smallest global shape that has room for this part."""
        return tuple(map(_reach, self._entries, self._array.shape))

    def place(self, shape: tuple[int, ...]) -> None:
        """Find the global index of each item, or say why the part does not fit."""
        if len(shape) != len(self._entries):
            raise ValueError(f"part= has {len(self._entries)} axes, and the whole shape {shape}")
        taken = list(map(_taken, self._entries, shape))
        if (selected := tuple(map(len, taken))) != self._array.shape:
            raise ValueError(
                f"part= selects shape {selected} of the whole {shape}, but the array has shape "
                f"{self._given_shape}. If it has ghost cells, pass its interior. If the index "
                "overshoots the end or counts from it, give the global shape="
            )
        for axis, indices in enumerate(taken):
            order = None
            if isinstance(indices, range):
                if indices.step < 0:
                    indices, self._array = indices[::-1], np.flip(self._array, axis)
            elif (indices[1:] < indices[:-1]).any():
                order = np.argsort(indices, kind="stable")
            self._axes.append((indices, order))

    def bounds(self) -> Bounds | None:
        """None if the part is strided or given by indices, and so has no edges to speak of."""
        ranges = [i for i, _ in self._axes if isinstance(i, range) and (i.step == 1 or len(i) == 1)]
        return tuple((i[0], i[-1] + 1) for i in ranges) if len(ranges) == len(self._axes) else None

    def inside(self, box: Box) -> tuple[tuple[Any, ...], Array] | None:
        """The items that lie in a block of the whole, with their index in that block."""
        in_box, in_part = [], []
        for (indices, order), side in zip(self._axes, box, strict=True):
            there, here = _overlap(indices, order, side)
            if not _length(there):
                return None
            in_box.append(there)
            in_part.append(here)
        return _outer(in_box), self._array[_outer(in_part)]


def _one_entry_an_axis(index: Any, ndim: int) -> list[int | Taken]:
    """The index with `...` and the axes left out written as slices."""
    given = list(index) if isinstance(index, tuple) else [index]
    entries = [entry if entry is ... else _entry(entry, len(given)) for entry in given]
    arrays = [entry for entry in entries if isinstance(entry, np.ndarray)]
    has_integer = any(isinstance(entry, int) for entry in entries)
    is_grid = all(np.ndim(entry) == len(given) for entry in given)
    if arrays and not is_grid and (len(arrays) > 1 or has_integer):
        raise ValueError(
            "part= takes an array of indices beside slices only, or for each axis from np.ix_"
        )
    missing = ndim - sum(isinstance(entry, slice | np.ndarray) for entry in entries)
    dots = [i for i, entry in enumerate(entries) if entry is ...] or [len(entries)]
    if missing < 0 or len(dots) > 1:
        raise ValueError(f"part= is no index that gives an array of {ndim} dimensions")
    entries[dots[0] : dots[0] + 1] = [slice(None)] * missing
    if not entries:
        raise ValueError("part= needs an array of one dimension or more. Use shared=True")
    return entries  # type: ignore[return-value]


def _entry(entry: Any, axes: int) -> int | Taken:
    if isinstance(entry, slice):
        return slice(*(n and operator.index(n) for n in (entry.start, entry.stop, entry.step)))
    indices = np.asarray(entry)
    if indices.dtype.kind in "iu" and indices.ndim == 0:
        return int(indices)
    if indices.dtype.kind == "b" and indices.ndim == 1:
        return indices
    if indices.dtype.kind in "iu" and indices.ndim in (1, axes) and indices.size in indices.shape:
        return indices.reshape(-1)
    raise TypeError(
        "part= takes slices, integers and 1-D arrays of indices, as in np.s_[lo:hi, :], "
        f"not this {type(entry).__name__}"
    )


def _reach(entry: Taken, length: int) -> int:
    if isinstance(entry, np.ndarray) and entry.dtype == bool:
        return len(entry)
    first = entry.min() if isinstance(entry, np.ndarray) else entry.start or 0
    if first < 0:
        raise ValueError("part= counts from the end, which is unknown: give the global shape=")
    if isinstance(entry, np.ndarray):
        return int(entry.max()) + 1
    step = entry.step or 1
    if step < 0 and entry.start is not None:
        return int(first) + 1
    reach = int(first) + (length - 1) * abs(step) + 1
    # The last of equal blocks may overshoot, as in numpy. One that starts at 0 is a mistake.
    return max(reach, entry.stop or 0) if first == 0 and step == 1 else reach


def _taken(entry: Taken, length: int) -> range | Array:
    if isinstance(entry, slice):
        return range(length)[entry]
    if entry.dtype == bool:
        if len(entry) != length:
            raise ValueError(f"part= has a mask of {len(entry):,} for an axis of length {length:,}")
        return np.flatnonzero(entry)
    if entry.max() >= length or entry.min() < -length:
        raise ValueError(f"part= has an index outside an axis of length {length:,}")
    indices = entry.astype(np.intp, copy=False)
    return indices % length if indices.min() < 0 else indices


def _overlap(indices: range | Array, order: Array | None, side: slice) -> tuple[Taken, Taken]:
    """Which of the indices lie within one side of a block: counted there, and in the part."""
    if isinstance(indices, range):
        first, stop = (
            len(range(indices.start, end, indices.step)) for end in (side.start, side.stop)
        )
        within = indices[first:stop]
        there = slice(within.start - side.start, within.stop - side.start, within.step)
        return there, slice(first, first + len(within), 1)
    first, stop = np.searchsorted(indices, [side.start, side.stop], sorter=order).tolist()
    taken = slice(first, stop, 1) if order is None else order[first:stop]
    return indices[taken] - side.start, taken


def _length(taken: Taken) -> int:
    return len(range(taken.start, taken.stop, taken.step) if isinstance(taken, slice) else taken)


def _outer(axes: list[Taken]) -> tuple[Any, ...]:
    """The index of every combination. Numpy would pair two arrays of indices instead."""
    if sum(isinstance(taken, np.ndarray) for taken in axes) < 2:
        return tuple(axes)
    return np.ix_(*(np.r_[taken] for taken in axes))
