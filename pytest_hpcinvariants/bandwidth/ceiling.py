"""Checks transfers against a throughput ceiling, exactly.

`windows` finds the stretch of time that is furthest over the limit. This module decides whether
that excess is real or only the rounding of a float clock, and checks the latency and the floor.
"""

from __future__ import annotations

import math

import numpy as np

from pytest_hpcinvariants.bandwidth import messages
from pytest_hpcinvariants.bandwidth.bounds import Bounds, CeilingReport
from pytest_hpcinvariants.bandwidth.labels import Indices
from pytest_hpcinvariants.bandwidth.transfers import Transfers
from pytest_hpcinvariants.bandwidth.windows import Floats, busy_time, worst_window
from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.units import Quantity, parse_duration, parse_rate, parse_size, unit_of

# Rounding that a correct link cannot avoid, in steps of the float clock: at the two ends of a
# window, and at each distinct end time, since `now += nbytes / limit` can err one way for ever.
_STEPS_A_WINDOW = 3.0
_STEPS_AN_END = 0.5
_RELATIVE_SLACK = 1e-12


class Ceiling(Bounds):
    """What a link can carry: each transfer waits `latency`, then all share `limit`.

    `burst` bytes may pass on top of that, as from a full token bucket. `resolution` is the step
    of a coarse clock. `floor` is the least mean rate while anything is in flight::

        Ceiling("100 GiB/s", latency="20 ms").check(read_trace("run.csv")).raise_for_errors()
    """

    def __init__(
        self,
        limit: Quantity | None = None,
        latency: Quantity = 0.0,
        *,
        burst: Quantity = 0.0,
        resolution: Quantity = 0.0,
        floor: Quantity | None = None,
    ) -> None:
        super().__init__(
            limit=math.inf if limit is None and floor is not None else parse_limit(limit),
            latency=parse_duration(latency, "latency"),
            burst=parse_size(burst, "burst"),
            resolution=parse_duration(resolution, "resolution"),
            floor=None if floor is None else parse_rate(floor, "floor"),
            limit_unit=unit_of(limit),
            floor_unit=unit_of(floor),
        )
        if self.floor is not None and self.floor > self.limit:
            raise ValueError(f"floor={floor!r} is above limit={limit!r}: lower it, or swap them")
        if limit is None and (self.latency or self.burst):
            raise ValueError('latency and burst need a limit, as in limit="100 GiB/s"')

    def __repr__(self) -> str:
        return f"Ceiling({', '.join(f'{key}={value!r}' for key, value in self.figures().items())})"

    def check(self, transfers: Transfers) -> CeilingReport:
        """Say whether some link with this ceiling could have carried the transfers."""
        if not isinstance(transfers, Transfers):
            raise TypeError(
                f"expected Transfers, not {type(transfers).__name__}: "
                "use Transfers(start=, end=, nbytes=) or read_trace(path)"
            )
        return check_ceiling(self, transfers)


def parse_limit(limit: Quantity | None) -> float:
    """Bytes a second, above zero."""
    if limit is None:
        raise ValueError('a ceiling needs a limit, as in limit="100 GiB/s"')
    rate = parse_rate(limit, "limit")
    if rate == 0:
        raise ValueError(f'limit={limit!r} lets nothing through: give a rate such as "1 GB/s"')
    return rate


def check_ceiling(ceiling: Bounds, transfers: Transfers) -> CeilingReport:
    """Check the limit, the latency and the floor."""
    report = check_speed(ceiling, transfers)
    report.findings += check_floor(ceiling, transfers)
    return report


def check_speed(
    ceiling: Bounds, transfers: Transfers, skew: float = 0.0, among: Indices | None = None
) -> CeilingReport:
    """Check the limit and the latency. Two transfers' clocks may disagree by `skew`.

    With `among`, only the transfers at those positions count against the limit.
    """
    if not len(transfers):
        return CeilingReport([Finding("nothing-checked", "there is no transfer to check")])
    if ceiling.limit == math.inf:
        return CeilingReport()
    resolution = max(ceiling.resolution, transfers.resolution)
    excess, inside, broken = _search(ceiling, transfers, among, resolution + skew)
    first, last = float(transfers.start[inside].min()), float(transfers.end[inside].max())
    needed = ceiling.latency + float(transfers.nbytes[inside].sum()) / ceiling.limit
    report = CeilingReport(
        excess_bytes=max(excess, 0.0),
        window=(float(transfers.origin) + first, float(transfers.origin) + last),
        ratio=needed / (last - first) if last > first else math.inf if needed else 0.0,
        indices=inside,
    )
    if broken:
        message = messages.over_ceiling(ceiling, transfers, report, resolution + skew)
        report.findings.append(Finding("bandwidth-ceiling", message))

    rounding = _STEPS_A_WINDOW * _clock_step(transfers) + _RELATIVE_SLACK * ceiling.latency
    shortest_allowed = ceiling.latency - resolution - rounding
    short = np.flatnonzero(transfers.end - transfers.start < shortest_allowed)
    if len(short):
        message = messages.under_latency(ceiling, transfers, short)
        report.findings.append(Finding("bandwidth-latency", message))
    return report


def check_floor(ceiling: Bounds, transfers: Transfers, busy: float | None = None) -> list[Finding]:
    """Check the floor, over `busy` seconds if the caller knows better than the time stamps."""
    if not ceiling.floor or not len(transfers):
        return []
    busy = transfers.busy_time() if busy is None else busy
    moved = float(transfers.nbytes.sum())
    rounding = (_STEPS_A_WINDOW + len(transfers)) * _clock_step(transfers)
    least_busy = busy * (1 - _RELATIVE_SLACK) - rounding - ceiling.resolution
    if ceiling.floor * least_busy - moved >= 1:
        return [Finding("bandwidth-floor", messages.under_floor(ceiling, transfers, busy))]

    # The clock may be too coarse to show a slow link, however slow.
    resolution = max(ceiling.resolution, transfers.resolution)
    most_busy = busy_time(transfers.start, transfers.end + resolution)
    if not most_busy or (
        ceiling.floor * most_busy > moved and most_busy > 2 * least_busy and resolution
    ):
        message = messages.floor_not_judged(ceiling, transfers, busy, resolution)
        return [Finding("nothing-checked", message, "warning")]
    return []


def _search(
    ceiling: Bounds, transfers: Transfers, among: Indices | None, resolution: float
) -> tuple[float, Indices, bool]:
    """The worst window's excess, its transfers, and whether it breaks the ceiling."""
    # An empty transfer is never the reason for an excess, and would hide the window of interest.
    size = transfers.nbytes
    kept = np.flatnonzero(size) if among is None else among[size[among] > 0]
    if not len(kept):
        kept = np.arange(1)
    start, end = transfers.start, transfers.end
    if len(kept) < len(size):
        start, end, size = start[kept], end[kept], size[kept]
    zero = start.min()
    due = end - zero + resolution
    # One that is shorter than the latency has its own finding, and counts as instantaneous here.
    release = np.minimum(start - zero + ceiling.latency, due)
    step_bytes = _clock_step(transfers) * ceiling.limit

    def breaks(excess: float, drift: float = 0.0) -> bool:
        over = excess - ceiling.burst
        return over >= 1 and over > _STEPS_A_WINDOW * step_bytes + drift

    excess, inside = worst_window(release, due, size, ceiling.limit)
    if not breaks(excess):
        return excess, kept[inside], False
    most_drift = _STEPS_AN_END * step_bytes * len(inside) + _RELATIVE_SLACK * size[inside].sum()
    if breaks(excess, most_drift):
        return excess, kept[inside], True

    # Rounding may explain this window, yet a shorter one could hold a real escape.
    _, end_index, sharers = np.unique(due, return_inverse=True, return_counts=True)
    drift: Floats = _STEPS_AN_END * step_bytes / sharers[end_index] + _RELATIVE_SLACK * size
    real, culprits = worst_window(release, due, np.maximum(size - drift, 0), ceiling.limit)
    if breaks(real):
        return excess, kept[culprits], True
    return excess, kept[inside], False


def _clock_step(transfers: Transfers) -> float:
    """The distance between neighbouring floats at the largest time."""
    return math.ulp(max(abs(transfers.start.min()), abs(transfers.end.max())))
