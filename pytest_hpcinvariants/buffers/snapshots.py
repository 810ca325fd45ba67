"""A buffer's contents at one moment, to compare with later."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pytest_hpcinvariants.buffers import blocks
from pytest_hpcinvariants.buffers.blocks import Box, boxes, cut, memory_order
from pytest_hpcinvariants.buffers.comparison import compare, differing_blocks
from pytest_hpcinvariants.buffers.differences import (
    MAX_RANGES,
    describe,
    format_box,
    name_of,
    table,
)
from pytest_hpcinvariants.buffers.memory import Array, FreedMemoryError, as_array
from pytest_hpcinvariants.buffers.regions import regions
from pytest_hpcinvariants.findings import Finding, Report
from pytest_hpcinvariants.frames import user_location
from pytest_hpcinvariants.wording import plural

__tracebackhide__ = True


class Snapshot:
    """Remembers a buffer's bits: NaN equals the same NaN, and -0.0 differs from 0.0.

        snap = Snapshot(grid)
        exchange_halo(grid)
        snap.assert_unchanged(ignore=[0, -1])

    With `digest=True` it keeps a hash of each block instead of a copy, and so can name
    the blocks that changed but not the items or their old values.
    """

    def __init__(self, buffer: Any, *, digest: bool = False) -> None:
        # One record of a structured array is a view. Any other scalar is a copy of an item.
        if isinstance(buffer, np.generic) and buffer.base is None:
            raise TypeError(
                f"this {type(buffer).__name__} is a copy of one item, so it can never change: "
                "pass a slice, such as a[:1] for a[0]"
            )
        array = as_array(buffer)
        # The buffer itself, not our view: a view would stop a bytearray from being resized
        # and an mmap from being closed.
        self._buffer = buffer
        self._form = (array.dtype, array.shape)
        self._description = describe(array)
        self._before = _Hashes(array) if digest else array.copy(order="K")

    def diff(self) -> Array:
        """The indices that changed, as `np.argwhere` gives them.

        With `digest=True`, all the indices of each block that changed.
        """
        now = as_array(self._buffer)
        if (now.dtype, now.shape) != self._form:
            raise ValueError(f"the buffer has no indices to compare: it {self._reformed(now)}")
        marked: Iterable[tuple[Box, Array]]
        if isinstance(self._before, _Hashes):
            marked = ((b, np.ones(cut(now, b).shape, bool)) for b in self._before.changed(now))
        else:
            marked = differing_blocks(self._before, now, memory_order(now))
        parts = [np.argwhere(mask) + np.array([s.start for s in box], int) for box, mask in marked]
        indices = np.concatenate([np.empty((0, now.ndim), np.intp), *parts])
        return indices[np.lexsort(indices.T[::-1])] if len(parts) > 1 else indices

    def assert_unchanged(self, ignore: Any = None) -> None:
        """Fail if any item changed outside `ignore`: a numpy index or mask, or a list of them."""
        Report(findings_of(self, ignore)).raise_for_errors()

    def _changes(self, ignore: Any) -> tuple[str, str] | None:
        """A rule id, and what happened to the buffer."""
        if isinstance(self._before, _Hashes) and ignore is not None:
            raise ValueError(
                "a hash cannot leave out part of its block, so digest=True takes no ignore=: "
                "take the snapshot of a view that holds only what must stay unchanged"
            )
        try:
            now = as_array(self._buffer)
        except FreedMemoryError as error:
            return "nothing-checked", f"could not be compared with its snapshot: {error}"
        if (now.dtype, now.shape) != self._form:
            return "buffer-changed", self._reformed(now)
        if isinstance(self._before, _Hashes):
            changes = self._before.describe_changes(now)
        else:
            ignored = regions(ignore, now.shape)
            if any(region.size == now.size > 0 for region in ignored):
                return "nothing-checked", f"({self._description}): ignore= covers all of it"
            found = compare(self._before, now, ignored=ignored)
            outside = " outside the ignored part" if ignored else ""
            changes = f"{found.share} changed{outside}\n{found.details()}" if found.count else ""
        return ("buffer-changed", f"({self._description}): {changes}") if changes else None

    def _reformed(self, now: Array) -> str:
        return f"was ({self._description}) and is now ({describe(now)})"


def findings_of(snapshot: Snapshot, ignore: Any = None, name: str | None = None) -> list[Finding]:
    """What `assert_unchanged` raises. Without a `name`, the calling line supplies one."""
    changes = snapshot._changes(ignore)
    if changes is None:
        return []
    rule, text = changes
    if name is not None:
        return [Finding(rule, f"{name} {text}")]
    return [Finding(rule, f"{name_of(snapshot._buffer)} {text}", location=user_location())]


class _Hashes:
    """A hash of each block. Blocks are at least 1 KiB, so the hashes are at most 1/32 of it."""

    def __init__(self, array: Array) -> None:
        self._axes = memory_order(array)
        self._block_bytes = min(max(array.nbytes // 1024, 1024), 64 * 1024)
        hashes = (self._hash(array, box) for box in self._boxes(array))
        self._hashes = np.fromiter(hashes, "V16")

    def changed(self, array: Array) -> Iterator[Box]:
        for box, before in zip(self._boxes(array), self._hashes, strict=True):
            if self._hash(array, box) != before.tobytes():
                yield box

    def describe_changes(self, array: Array) -> str:
        changed = self.changed(array)
        rows = [(format_box(box), "") for box in itertools.islice(changed, MAX_RANGES)]
        if not rows:
            return ""
        count = len(rows) + sum(1 for _ in changed)
        return (
            f"{count:,} of {plural(len(self._hashes), 'block')} changed\n"
            f"{table(rows, count, 'block')}\n\n"
            "Without digest=True this would name the items, with their old and new values."
        )

    def _boxes(self, array: Array) -> Iterator[Box]:
        return boxes(array, self._axes, self._block_bytes)

    def _hash(self, array: Array, box: Box) -> bytes:
        return blocks.digest(cut(array, box).transpose(self._axes))
