"""The figures of a ceiling, and the report that a check against them gives.

They stand apart from `ceiling`, which parses and checks, so that `messages` can word them too.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from pytest_hpcinvariants.bandwidth.labels import Indices
from pytest_hpcinvariants.findings import Report


@dataclasses.dataclass(eq=False)
class Bounds:
    """A ceiling in bytes and seconds. The limit is infinite where there is only a floor."""

    limit: float
    latency: float
    burst: float
    resolution: float
    floor: float | None
    #: The units in which the user wrote the two rates, or None for a bare number.
    limit_unit: str | None
    floor_unit: str | None

    def figures(self) -> dict[str, float | None]:
        """What the verdict depends on, by keyword."""
        return {name: value for name, value in vars(self).items() if not name.endswith("_unit")}

    def allowed_bytes(self, seconds: float) -> float:
        """The most that transfers may move between their first start and their last end."""
        return self.limit * max(seconds - self.latency, 0) + self.burst

    def factor(self, nbytes: float, seconds: float) -> float:
        """How many times too fast it is to move so many bytes in this time."""
        if self.burst:
            return nbytes / self.allowed_bytes(seconds)
        return (self.latency + nbytes / self.limit) / seconds if seconds else math.inf


@dataclasses.dataclass
class CeilingReport(Report):
    """A `Report` with the figures of the worst window, which a pass has too::

    report = Ceiling("1 GB/s").check(transfers)
    print(report.window, report.ratio, transfers.labels[report.indices])
    """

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


def breaks_ceiling(report: Report) -> bool:
    """True if the report has found a window with too many bytes."""
    return any(finding.rule == "bandwidth-ceiling" for finding in report.findings)
