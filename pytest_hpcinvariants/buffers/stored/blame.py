"""Says which ranks own the items of a global array that differ, and where in their parts.

Differences that lie only where two parts meet point to the halo exchange. Those that reach into
the interior point to the computation, or to a halo error that has had time to spread.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pytest_hpcinvariants.buffers.memory import Array
from pytest_hpcinvariants.buffers.stored.assembly import Slab
from pytest_hpcinvariants.buffers.stored.parts import Bounds
from pytest_hpcinvariants.wording import format_ranks, plural

_MAX_RANKS_LISTED = 8
#: The edge of a part is its outer layer, or in a thick part up to this share from each side.
_EDGE_SHARE = 4
_FAR = np.iinfo(np.intp).max


class RankBlame:
    """Collects the differing items slab by slab. `bounds` is as in `Assembly`."""

    def __init__(self, shape: tuple[int, ...], bounds: Sequence[Bounds | None]) -> None:
        self._shape = shape
        self._counts = np.zeros(len(bounds), np.intp)
        self._has_edges = None not in bounds and len(set(filter(None, bounds))) > 1
        self._bounds = np.array([each or [(0, 0)] * len(shape) for each in bounds])
        self._at_inner_edges = self._at_any_edge = self._width = 0
        self._could_be_inside = False

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self._counts).tolist())

    def add(self, slab: Slab, marked: Array) -> None:
        owners = slab.owners[marked]
        self._counts += np.bincount(owners, minlength=len(self._counts))
        if self._has_edges and len(owners):
            self._measure_edges(slab, marked, owners)

    def describe(self) -> str:
        if len(self._counts) == 1:
            return ""
        listed = self.ranks[:_MAX_RANKS_LISTED]
        shares = ", ".join(f"{self._counts[rank]:,} on rank {rank}" for rank in listed)
        more = ", ..." * (len(listed) < len(self.ranks))
        owners = f"They belong to {format_ranks(self.ranks)}"
        owners += f": {shares}{more}." if len(listed) > 1 else "."
        return f"{owners}\n{self._describe_edges()}" if self._has_edges else owners

    def _measure_edges(self, slab: Slab, marked: Array, owners: Array) -> None:
        depths = np.full(len(owners), _FAR)
        at_inner_edge = np.zeros(len(owners), bool)
        could_be_inside = np.ones(len(owners), bool)
        for axis, index in enumerate(marked.nonzero()):
            index = index + slab.box[axis].start
            start, stop = self._bounds[owners, axis, 0], self._bounds[owners, axis, 1]
            is_split = stop - start < self._shape[axis]
            edge_width = np.maximum((stop - start) // _EDGE_SHARE, 1) * is_split
            could_be_inside &= stop - start > 2 * edge_width
            sides = (index - start, start > 0), (stop - 1 - index, stop < self._shape[axis])
            # The ends of a split axis count too, since a periodic domain exchanges halos there.
            for depth, has_neighbour in sides:
                is_near = depth < edge_width
                np.minimum(depths, depth, out=depths, where=is_near)
                at_inner_edge |= is_near & has_neighbour
        near = depths[depths < _FAR]
        self._at_any_edge += len(near)
        self._at_inner_edges += int(at_inner_edge.sum())
        self._width = max(self._width, int(near.max(initial=0)) + 1)
        self._could_be_inside |= bool(could_be_inside.any())

    def _describe_edges(self) -> str:
        total = int(self._counts.sum())
        if not self._at_inner_edges:
            return "None lies near where two parts meet."
        if self._at_any_edge < total:
            inside = plural(total - self._at_any_edge, "item")
            return f"They reach into the interior of the parts, with {inside} there."
        if not self._could_be_inside:
            return "All lie along the edges of parts, but parts this thin have no interior."
        return (
            f"All lie along the edges of parts, at most {plural(self._width, 'item')} deep: "
            "look at the halo exchange, and at the bounds of loops."
        )
