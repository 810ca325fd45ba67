"""A throughput ceiling, and the exact check of transfers against it."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from pytest_hpcinvariants.bandwidth import messages
from pytest_hpcinvariants.bandwidth.transfers import Floats, Indices, Transfers
from pytest_hpcinvariants.bandwidth.windows import busy_time, worst_window
from pytest_hpcinvariants.findings import Finding, Report
from pytest_hpcinvariants.units import Quantity, parse_duration, parse_rate, parse_size

# Rounding that a correct link cannot avoid, in steps of the float clock: at the two ends of a
# window, and at each distinct end time, since `now += nbytes / limit` can err one way for ever.
_STEPS_A_WINDOW = 3.0
_STEPS_AN_END = 0.5
_RELATIVE_SLACK = 1e-12


@dataclasses.dataclass
class CeilingReport(Report):
    """A `Report` with the figures of the worst window, which a pass has too."""

    #: The smallest burst that would pass.
    excess_bytes: float = 0.0
    #: The first start and the last end of the window's transfers; None with no transfer.
    window: tuple[float, float] | None = None
    #: The time that the window's bytes need, `latency + bytes / limit`, over the time they took.
    ratio: float = 0.0
    #: The positions of the window's transfers among those checked.
    indices: Indices = dataclasses.field(
        default_factory=lambda: np.empty(0, np.intp), repr=False, compare=False
    )


def add_note(report: Report, note: str) -> None:
    """Add a line under the report's findings, if it has any."""
    if report.findings:
        last = report.findings[-1]
        report.findings[-1] = dataclasses.replace(last, message=f"{last.message}\n{note}")


class Ceiling:
    """What a link can carry: each transfer waits `latency`, then all share `limit`.

    `burst` bytes may pass on top of that, as from a full token bucket. `resolution` is the step
    of a coarse clock. `floor` is the least mean rate while anything is in flight.
    """

    def __init__(
        self,
        limit: Quantity,
        latency: Quantity = 0.0,
        *,
        burst: Quantity = 0.0,
        resolution: Quantity = 0.0,
        floor: Quantity | None = None,
    ) -> None:
        self.limit = parse_limit(limit)
        self.latency = parse_duration(latency, "latency")
        self.burst = parse_size(burst, "burst")
        self.resolution = parse_duration(resolution, "resolution")
        self.floor = None if floor is None else parse_rate(floor, "floor")
        if self.floor is not None and self.floor > self.limit:
            raise ValueError(f"floor={floor!r} is above limit={limit!r}: lower it, or swap them")

    def __repr__(self) -> str:
        return f"Ceiling({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def check(self, transfers: Transfers) -> CeilingReport:
        """Say whether some link with this ceiling could have carried the transfers."""
        if not isinstance(transfers, Transfers):
            raise TypeError(
                f"expected Transfers, not {type(transfers).__name__}: "
                "use Transfers(start=, end=, nbytes=) or read_trace(path)"
            )
        report = check_speed(self, transfers)
        report.findings += check_floor(self, transfers)
        return report


def parse_limit(limit: Quantity) -> float:
    rate = parse_rate(limit, "limit")
    if rate == 0:
        raise ValueError(f'limit={limit!r} lets nothing through: give a rate such as "1 GB/s"')
    return rate


def check_speed(
    ceiling: Ceiling, transfers: Transfers, skew: float = 0.0, among: Indices | None = None
) -> CeilingReport:
    """Check the limit and the latency. Two transfers' clocks may disagree by `skew`.

    With `among`, only the transfers at those positions count against the limit.
    """
    if not len(transfers):
        return CeilingReport([Finding("nothing-checked", "there is no transfer to check")])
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


def check_floor(ceiling: Ceiling, transfers: Transfers, busy: float | None = None) -> list[Finding]:
    """Check the floor, over `busy` seconds if the caller knows better than the time stamps."""
    if not ceiling.floor or not len(transfers):
        return []
    if busy is None:
        # A coarse clock piles the transfers of one tick on top of each other. Spread them over
        # the tick, but to no more than their own durations.
        busy = min(
            busy_time(transfers.start, transfers.end + transfers.resolution),
            float((transfers.end - transfers.start).sum()),
        )
    rounding = (_STEPS_A_WINDOW + len(transfers)) * _clock_step(transfers)
    least_busy = busy * (1 - _RELATIVE_SLACK) - rounding - ceiling.resolution
    if ceiling.floor * least_busy - transfers.nbytes.sum() < 1:
        return []
    return [Finding("bandwidth-floor", messages.under_floor(ceiling.floor, transfers, busy))]


def _search(
    ceiling: Ceiling, transfers: Transfers, among: Indices | None, resolution: float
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
