"""The text of the findings about a ceiling."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from pytest_hpcinvariants.bandwidth.transfers import Indices, Transfers
from pytest_hpcinvariants.units import format_duration, format_rate, format_size
from pytest_hpcinvariants.wording import plural

if TYPE_CHECKING:
    from pytest_hpcinvariants.bandwidth.ceiling import Ceiling, CeilingReport

_ROWS = 8
_WIDTH = 40


def over_ceiling(
    ceiling: Ceiling, transfers: Transfers, report: CeilingReport, resolution: float
) -> str:
    inside = report.indices
    moved = float(transfers.nbytes[inside].sum())
    took = float(transfers.end[inside].max() - transfers.start[inside].min())
    text = f"{plural(len(inside), 'transfer')} moved {format_size(moved)} in "
    limit = f"the limit of {format_rate(ceiling.limit)}"
    if took > 0:
        text += f"{format_duration(took)}: {format_rate(moved / took)}"
    else:
        text += "no time at all"
    if ceiling.latency:
        text += (
            f". At {limit}, after {format_duration(ceiling.latency)} of latency, that takes "
            f"{format_duration(ceiling.latency + moved / ceiling.limit)}"
        )
        text += f", {_times(report.ratio)} as long" if took > 0 else ""
    else:
        text += f", {_times(report.ratio)} {limit}" if took > 0 else f", against {limit}"

    burst = math.ceil(report.excess_bytes)
    advice = f"A burst of {format_size(burst)} (burst={burst:_}) would allow this"
    if ceiling.burst:
        advice += f"; the ceiling has {format_size(ceiling.burst)}"
    advice += "."
    if resolution >= 1e-9:
        advice += f" The clock was given {format_duration(resolution)} of leeway."
    elif took == 0:
        advice += " If the clock is coarse, give its step as resolution=."
    return f"{text}\n\n{_timeline(transfers, inside)}\n\n{advice}"


def under_latency(ceiling: Ceiling, transfers: Transfers, short: Indices) -> str:
    durations = (transfers.end - transfers.start)[short]
    took = float(durations.min())
    return (
        f"{plural(len(short), 'transfer')} took less than the latency of "
        f"{format_duration(ceiling.latency)}. The shortest took {format_duration(took)}, "
        f"{format_duration(ceiling.latency - took)} too little\n\n"
        f"{_timeline(transfers, short[[np.argmin(durations)]])}"
    )


def under_floor(floor: float, transfers: Transfers, busy: float) -> str:
    moved = float(transfers.nbytes.sum())
    return (
        f"{plural(len(transfers), 'transfer')} moved {format_size(moved)} in the "
        f"{format_duration(busy)} during which any was in flight: {format_rate(moved / busy)}, "
        f"{_times(moved / busy / floor)} the floor of {format_rate(floor)}\n\n"
        f"{_timeline(transfers, np.arange(len(transfers)))}"
    )


def _times(ratio: float) -> str:
    """A ratio, with enough digits to tell it from 1 and from 0."""
    if ratio >= 100:
        return f"{ratio:,.0f} times"
    distance = min(abs(ratio - 1), ratio) or 1
    decimals = 1 - math.floor(math.log10(distance * 1.001))
    return f"{ratio:.{min(max(decimals, 1), 12)}f} times"


def _timeline(transfers: Transfers, chosen: Indices) -> str:
    """The largest of the chosen transfers as bars, in order of their starts."""
    first, last = float(transfers.start[chosen].min()), float(transfers.end[chosen].max())
    by_size = chosen[np.argsort(-transfers.nbytes[chosen], kind="stable")]
    shown = sorted(by_size[:_ROWS], key=lambda i: (transfers.start[i], i))
    margin = len(f"  #{max(shown)}  ")

    # Enough decimals to tell the ends apart, however far the clock is from zero.
    decimals = min(max(3 - math.floor(math.log10(last - first)), 0), 15) if last > first else 9
    magnitude = abs(float(transfers.origin) + last) or 1
    decimals = min(decimals, max(15 - math.floor(math.log10(magnitude)), 0))
    left, right = (
        f"{np.format_float_positional(float(transfers.origin) + time, decimals, trim='-')} s"
        for time in (first, last)
    )
    lines = [f"{'':{margin}}{left} {right:>{max(_WIDTH + 1 - len(left), 0)}}"]
    cells_a_second = _WIDTH / (last - first) if last > first else 0.0
    for i in shown:
        begin = min(round((transfers.start[i] - first) * cells_a_second), _WIDTH - 1)
        length = max(round((transfers.end[i] - first) * cells_a_second) - begin, 1)
        bar = f"{'':{begin}}|{'=' * length}|"
        size = format_size(transfers.nbytes[i])
        lines.append(f"{f'  #{i}':{margin}}{bar:{_WIDTH + 2}} {size:>10}   {transfers.labels[i]}")
    if len(rest := by_size[_ROWS:]):
        lines.append(
            f"  and {len(rest):,} more, {format_size(transfers.nbytes[rest].sum())} in all"
        )
    return "\n".join(line.rstrip() for line in lines)
