"""Finds where two arrays of one shape differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_hpcinvariants.buffers.blocks import (
    Box,
    Tolerance,
    boxes,
    cut,
    memory_order,
    same_memory,
)
from pytest_hpcinvariants.buffers.differences import Differences
from pytest_hpcinvariants.buffers.memory import Array
from pytest_hpcinvariants.buffers.regions import Region

BITWISE = Tolerance()


def compare(
    old: Array, new: Array, tolerance: Tolerance = BITWISE, ignored: Sequence[Region] = ()
) -> Differences:
    differences = Differences(new.shape, tolerance)
    # Most comparisons pass. Only a failure pays for the walk in C order that its message needs.
    if any(differing_blocks(old, new, memory_order(new), tolerance, ignored)):
        for box, mask in differing_blocks(old, new, None, tolerance, ignored):
            differences.add(box, mask, cut(old, box), cut(new, box))
    return differences


def differing_blocks(
    old: Array,
    new: Array,
    axes: Sequence[int] | None = None,
    tolerance: Tolerance = BITWISE,
    ignored: Sequence[Region] = (),
) -> Iterator[tuple[Box, Array]]:
    """Each block with a difference, and its mask of them. `axes` is as for `boxes`."""
    if same_memory(old, new):
        return
    for box in boxes(new, axes):
        old_block, new_block = cut(old, box), cut(new, box)
        if same_memory(old_block, new_block):
            continue
        mask = tolerance.exceeded(old_block, new_block)
        for region in ignored:
            region.unmark(mask, box)
        if mask.any():
            yield box, mask
