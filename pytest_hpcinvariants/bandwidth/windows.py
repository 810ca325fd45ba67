"""The search for the window of time in which a link is furthest over its limit.

Let a link of that limit send, at each moment, the released transfer that is due first. No order
does better, so the transfer that it finishes latest, against its due time, closes the worst
window. With that end known, one pass over the release times finds where the window opens.
"""

from __future__ import annotations

import math
from heapq import heappop, heappush

import numpy as np

from pytest_hpcinvariants.bandwidth.transfers import Floats, Indices


def worst_window(release: Floats, due: Floats, size: Floats, limit: float) -> tuple[float, Indices]:
    """The largest `bytes - limit * length` of any window, and the transfers inside that window.

    It needs at least one transfer, and `release <= due`. The time is O(n log n).
    """
    order = np.argsort(release)
    release, due, size = release[order], due[order], size[order]
    close = due[np.argmax(_bytes_late(release, due, size, limit))]

    # Latest release first, so that of equally bad windows the shortest wins.
    candidates = np.flatnonzero(due <= close)[::-1]
    excess = np.cumsum(size[candidates]) - limit * (close - release[candidates])
    opening = release[candidates[np.argmax(excess)]]
    inside = candidates[release[candidates] >= opening]
    return float(size[inside].sum() - limit * (close - opening)), order[inside]


def busy_time(start: Floats, end: Floats) -> float:
    """The length of the union of the intervals. One that ends before it starts is empty."""
    order = np.argsort(start)
    start, end = start[order], end[order]
    covered = np.concatenate([start[:1], np.maximum.accumulate(end)[:-1]])
    return float(np.maximum(end - np.maximum(start, covered), 0).sum())


def _bytes_late(release: Floats, due: Floats, size: Floats, limit: float) -> Floats:
    """How late earliest-due-first finishes each transfer, in bytes. `release` is sorted."""
    if np.all(due[1:] >= due[:-1]):
        # Nothing overtakes, so the link is a plain queue, which has a closed form.
        sent = np.cumsum(size)
        return sent + np.maximum.accumulate(limit * release - (sent - size)) - limit * due

    by_due = np.argsort(due)
    urgency = np.empty_like(by_due)
    urgency[by_due] = np.arange(len(due))
    # Bytes are counted from the latest release: a running clock would gather rounding errors.
    room_after = np.append(np.diff(release) * limit, math.inf)
    unsent = size[by_due].tolist()
    last_release = [0] * len(due)
    waiting: list[int] = []
    for index, (job, room) in enumerate(zip(urgency.tolist(), room_after.tolist(), strict=True)):
        heappush(waiting, job)
        used = 0.0
        while waiting:
            job = waiting[0]
            used += unsent[job]
            if used > room:
                unsent[job] = used - room
                break
            heappop(waiting)
            # Its slot is free now, and keeps the bytes sent between that release and its finish.
            unsent[job] = used
            last_release[job] = index
    late: Floats = np.array(unsent) + limit * (release[np.array(last_release)] - due[by_due])
    return late[urgency]
