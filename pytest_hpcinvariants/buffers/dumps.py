"""Prints a buffer with the regions of its layout labelled.

The dump follows each finding on a watched buffer, and is what `Inspection.dump` returns.
"""

from __future__ import annotations

import numpy as np

from pytest_hpcinvariants.buffers.blocks import bits_differ
from pytest_hpcinvariants.buffers.differences import format_bits, format_box
from pytest_hpcinvariants.buffers.layouts import Layout, padded_length, padding_start
from pytest_hpcinvariants.buffers.memory import Array
from pytest_hpcinvariants.wording import plural

_RUNS_AT_EACH_END = 6


def dump(items: Array, layout: Layout) -> str:
    """One line for each run of equal items. Of a long region, only its two ends."""
    edges = [0, layout.size, padding_start(layout), padded_length(layout), len(items)]
    rows = [
        (label if i == 0 else "", *run)
        for label, start, stop in zip(
            ("data", "write id", "padding", "excess"), edges, edges[1:], strict=False
        )
        for i, run in enumerate(_runs(items[start:stop], start))
    ]
    width = max((len(index) for _, index, _ in rows), default=0)
    lines = [f"  {label:<8}  {index:<{width}}  {value}".rstrip() for label, index, value in rows]
    return "\n".join([f"{layout.name}, {plural(len(items), 'item')}:", *lines])


def _runs(region: Array, origin: int) -> list[tuple[str, str]]:
    if not region.size:
        return []
    changes = np.flatnonzero(bits_differ(region[:-1], region[1:])) + 1
    edges = np.concatenate([[0], changes, [len(region)]])

    def row(run: int) -> tuple[str, str]:
        item = region[edges[run] :][:1]
        is_odd_nan = np.isnan(item[0]) and bits_differ(np.array([np.nan]), item)[0]
        index = format_box((slice(origin + edges[run], origin + edges[run + 1]),))
        return index, f"nan ({format_bits(item)})" if is_odd_nan else str(item[0])

    runs = range(len(edges) - 1)
    if len(runs) <= 2 * _RUNS_AT_EACH_END + 1:
        return list(map(row, runs))
    return [*map(row, runs[:_RUNS_AT_EACH_END]), ("...", ""), *map(row, runs[-_RUNS_AT_EACH_END:])]
