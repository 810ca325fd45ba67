"""Draws bytes over time against the ceiling. This is the one module that needs matplotlib."""

from __future__ import annotations

import math
import textwrap
from typing import Any

import numpy as np

# Not pyplot, whose back end and current figure belong to the code under test.
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from pytest_hpcinvariants.bandwidth.ceiling import Ceiling, CeilingReport
from pytest_hpcinvariants.bandwidth.transfers import Floats, Transfers
from pytest_hpcinvariants.units import format_rate, format_size
from pytest_hpcinvariants.wording import plural

_MAX_POINTS = 4000
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")
_BYTES_COLOUR = "#1f5fa8"


def draw(title: str, ceiling: Ceiling, transfers: Transfers, report: CeilingReport) -> Figure:
    """The whole run on the left, and the transfers of its worst window on the right."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    verdict = ", ".join(f"[{finding.rule}]" for finding in report.findings) or "within the ceiling"
    figure.suptitle(textwrap.fill(f"{title}: {verdict}", 100), parse_math=False)
    whole, zoom = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    zero = transfers.start.min()
    start, end = transfers.start - zero, transfers.end - zero
    inside = report.indices
    _panel(whole, ceiling, start, end, transfers.nbytes)
    _panel(zoom, ceiling, start[inside], end[inside], transfers.nbytes[inside])

    is_over = any(finding.rule == "bandwidth-ceiling" for finding in report.findings)
    mark: dict[str, Any] = {"color": "#d62728" if is_over else "#2ca02c", "label": "worst window"}
    for axes in (whole, zoom):
        # The edge keeps a window of next to no length visible.
        axes.axvspan(start[inside].min(), end[inside].max(), alpha=0.15, linewidth=2, **mark)
    whole.set_title(f"Whole run: {plural(len(transfers), 'transfer')}", fontsize=10)
    whole.legend(loc="upper left", fontsize=9)
    excess = f", {format_size(report.excess_bytes)} over" if is_over else ""
    zoom.set_title(f"Worst window: {plural(len(inside), 'transfer')}{excess}", fontsize=10)
    return figure


def _panel(axes: Axes, ceiling: Ceiling, start: Floats, end: Floats, nbytes: Floats) -> None:
    order = np.argsort(end)
    first, last = start.min(), end.max()
    times = np.concatenate([[first], end[order]])
    power = min(int(math.log(max(nbytes.sum(), 1), 1024)), len(_UNITS) - 1)
    unit = 1024.0**power
    finished = np.concatenate([[0], np.cumsum(nbytes[order])]) / unit
    kept = np.linspace(0, len(times) - 1, min(len(times), _MAX_POINTS)).round().astype(int)
    axes.step(
        times[kept], finished[kept], where="post", color=_BYTES_COLOUR, label="bytes finished"
    )

    opens = min(first + ceiling.latency, last)
    burst = ceiling.burst / unit
    most = burst + ceiling.limit * (last - opens) / unit
    label = f"ceiling, {format_rate(ceiling.limit)}"
    axes.plot([first, opens, opens, last], [0, 0, burst, most], "k--", lw=1.2, label=label)
    top = min(max(most, finished[-1]), 2 * finished[-1]) or 1
    axes.set_ylim(-0.02 * top, 1.05 * top)
    axes.set_xlabel("time since the first start")
    axes.locator_params(nbins=5)
    axes.xaxis.set_major_formatter(EngFormatter(unit="s"))
    axes.set_ylabel(_UNITS[power])
