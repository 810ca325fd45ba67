"""What a guarded array holds until it is written, and how to tell which items still do.

`guards` fills each new array from here, and `buffers.assert_written` looks for what is left.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator

import numpy as np

from pytest_hpcinvariants.buffers.blocks import bits_differ, boxes, cut
from pytest_hpcinvariants.buffers.memory import Array, address

# A quiet NaN that no computation makes. Its payload starts high, so it survives in a float32.
_NAN = np.array(0x7FFD_5EED_B0A7_5EED, np.uint64).view(np.float64)
_WIDE_ITEM = np.frombuffer(bytes.fromhex("d7b0ed9e93c6e1a7"), np.uint8)
# Real data takes every value of a narrow item, so these vary along the array. None is 0 or 1.
_NARROW_ITEMS = np.array(
    sorted(range(2, 253), key=lambda byte: hashlib.sha256(bytes([byte])).digest()), np.uint8
)
_PERIODS = (251, 241, 239, 233, 229, 227)
_NARROW_BELOW = 4
_FALSE_ALARM_BITS = 20  # Random data looks unwritten in one array of a million.


class Poison:
    """Fills a contiguous array, and remembers with what."""

    def __init__(self, array: Array) -> None:
        items = array.reshape(-1, order="A")
        # A period that divided a row would make each column constant.
        period = next(period for period in _PERIODS if items.size % period or not items.size)
        pattern = np.zeros(min(period, items.size), array.dtype)
        for leaf in _leaves(pattern):
            _fill(leaf)
        self._pattern = np.frombuffer(pattern.tobytes(), np.uint8)
        self._start = address(array)
        for box in boxes(items):
            items[box] = self._original(items[box])

    def unwritten(self, view: Array) -> Array:
        """A mask of the items of `view` of which some part, such as a field, is still poison."""
        mask = np.zeros(view.shape, bool)
        for leaf in _leaves(view):
            same = self._matches(leaf)
            if (run := _telling_run(leaf)) > 1:
                same = _long_runs(same, run)
            mask |= same.any(axis=tuple(range(view.ndim, leaf.ndim)))
        return mask

    def is_undecidable(self, view: Array) -> bool:
        """True for a view that is all poison, but shorter than a run that would prove it."""
        is_short = any(view.size < _telling_run(leaf) for leaf in _leaves(view))
        return is_short and all(self._matches(leaf).all() for leaf in _leaves(view))

    def _matches(self, leaf: Array) -> Array:
        same = np.zeros(leaf.shape, bool)
        for box in boxes(leaf):
            block = cut(leaf, box)
            same[box] = ~bits_differ(self._original(block), block)
        return same

    def _original(self, block: Array) -> Array:
        """What a block of any view held at first. Addresses count only modulo the period."""
        period = len(self._pattern)
        offset = (address(block) - self._start) % period
        strides = [stride % period for stride in block.strides]
        reach = sum((length - 1) * s for length, s in zip(block.shape, strides, strict=True))
        repeated = np.tile(self._pattern, (offset + reach + block.itemsize) // period + 1)
        return np.ndarray(block.shape, block.dtype, repeated.data, offset, strides)


def _leaves(array: Array) -> Iterator[Array]:
    """Views of each field, and of the two halves of complex numbers."""
    if array.dtype.names is not None:
        for name in array.dtype.names:
            yield from _leaves(array[name])
    elif array.dtype.kind == "c":
        yield from (array.real, array.imag)
    elif array.nbytes:
        yield array


def _fill(leaf: Array) -> None:
    raw = leaf[..., None].view(np.uint8)
    if leaf.itemsize < _NARROW_BELOW:
        raw[...] = np.resize(_NARROW_ITEMS, raw.shape)
    elif leaf.dtype.kind == "f":
        leaf[...] = _NAN
    elif leaf.dtype.kind == "U":
        leaf[...] = "\ufdd7" * (leaf.itemsize // 4)  # Valid to print, yet never a character.
    else:
        raw[...] = np.resize(_WIDE_ITEM, leaf.itemsize)


def _telling_run(leaf: Array) -> int:
    """How many items in a row must equal the poison before chance is ruled out."""
    if leaf.itemsize >= _NARROW_BELOW or leaf.dtype.kind == "b":
        return 1
    return math.ceil((math.log2(leaf.size) + _FALSE_ALARM_BITS) / (8 * leaf.itemsize))


def _long_runs(same: Array, run: int) -> Array:
    """Keep the marks that are part of `run` in a row: along any axis, or across the rows' ends."""
    kept = np.zeros(same.shape, bool)
    lines: list[tuple[Array, Array]]
    lines = [(np.moveaxis(same, a, 0), np.moveaxis(kept, a, 0)) for a in range(same.ndim)]
    if same.ndim > 1:
        lines.append((same.reshape(-1), kept.reshape(-1)))
    for source, target in lines:
        count = max(0, len(source) - run + 1)
        starts = source[:count].copy(order="K")
        for shift in range(1, run):
            starts &= source[shift : shift + count]
        for shift in range(run):
            target[shift : shift + count] |= starts
    return kept
