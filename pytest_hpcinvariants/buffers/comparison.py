"""Finds where two arrays of one shape differ, block by block.

A `tolerance` of None is a snapshot's. It asks whether anything was written, so every bit counts,
under a mask too, and how far the items moved is not measured.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from pytest_hpcinvariants.buffers.blocks import (
    Box,
    bits_differ,
    boxes,
    cut,
    memory_order,
    same_memory,
)
from pytest_hpcinvariants.buffers.differences import Differences, Label
from pytest_hpcinvariants.buffers.masks import has_mask, mask_of
from pytest_hpcinvariants.buffers.memory import Array
from pytest_hpcinvariants.buffers.regions import IndexedRegion
from pytest_hpcinvariants.buffers.tolerances import Tolerance


def compare(
    old: Array,
    new: Array,
    tolerance: Tolerance | None,
    ignored: Sequence[IndexedRegion] = (),
    label: Label | None = None,
) -> Differences | None:
    """The items that differ outside the `ignored` regions, or None if there is none."""
    # Most comparisons pass. Only a failure pays for the walk in C order that its message needs.
    if same_memory(old, new):
        return None
    if not any(differing_blocks(old, new, memory_order(new), tolerance, ignored)):
        return None
    differences = Differences(new.shape, tolerance)
    for box, marked in differing_blocks(old, new, None, tolerance, ignored):
        differences.add(box, marked, cut(old, box), cut(new, box), label=label)
    return differences


def differing_blocks(
    old: Array,
    new: Array,
    axes: Sequence[int] | None = None,
    tolerance: Tolerance | None = None,
    ignored: Sequence[IndexedRegion] = (),
) -> Iterator[tuple[Box, Array]]:
    """Each block with a difference, and its differing items marked. `axes` is as for `boxes`."""
    for box in boxes(new, axes):
        old_block, new_block = cut(old, box), cut(new, box)
        if same_memory(old_block, new_block):
            continue
        marked = items_differ(old_block, new_block, tolerance)
        for region in ignored:
            region.unmark(marked, box)
        if marked.any():
            yield box, marked


def items_differ(old: Array, new: Array, tolerance: Tolerance | None) -> Array:
    """Marks the items of one block that differ."""
    if tolerance is not None:
        return tolerance.exceeded(old, new)
    if has_mask(old) or has_mask(new):
        return np.asarray(bits_differ(old, new) | bits_differ(mask_of(old), mask_of(new)))
    return bits_differ(old, new)
