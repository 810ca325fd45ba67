"""Words the findings about a ceiling, each with a timeline of the transfers to blame.

Rates are printed in the unit in which the user wrote the limit or the floor.
"""

from __future__ import annotations

import math

import numpy as np

from pytest_hpcinvariants.bandwidth.bounds import Bounds, CeilingReport
from pytest_hpcinvariants.bandwidth.labels import Indices
from pytest_hpcinvariants.bandwidth.transfers import Transfers
from pytest_hpcinvariants.units import format_duration, format_rate, format_size
from pytest_hpcinvariants.wording import plural

_ROWS = 8
_WIDTH = 40
# Enough digits to give the user's own figure back unrounded.
_AS_WRITTEN = 9


def over_ceiling(
    ceiling: Bounds, transfers: Transfers, report: CeilingReport, resolution: float
) -> str:
    """The worst window, how far over it is, and the burst that would allow it."""
    inside = report.indices
    moved, took = bytes_and_seconds(transfers, inside)
    text = f"{plural(len(inside), 'transfer')} moved {format_size(moved)} in "
    text += format_duration(took) if took else "no time at all"
    if took > resolution:
        text += f": {format_rate(moved / took, ceiling.limit_unit)}"
    text += _against_the_limit(ceiling, moved, took, resolution)

    burst = math.ceil(report.excess_bytes)
    advice = f"A burst of {format_size(burst)} (burst={burst:_}) would allow this"
    if ceiling.burst:
        advice += f"; the ceiling has {format_size(ceiling.burst)}"
    advice += "."
    if resolution >= 1e-9:
        advice += f" The clock was given {format_duration(resolution)} of leeway."
    elif took == 0:
        advice += " If the clock is coarse, give its step as resolution=."
    return "\n".join([text, "", _timeline(transfers, inside), "", advice, *transfers.hints])


def under_latency(ceiling: Bounds, transfers: Transfers, short: Indices) -> str:
    """The shortest of the transfers that took less than the latency."""
    durations = (transfers.end - transfers.start)[short]
    took = float(durations.min())
    return (
        f"{plural(len(short), 'transfer')} took less than the latency of "
        f"{format_duration(ceiling.latency)}. The shortest took {format_duration(took)}, "
        f"{format_duration(ceiling.latency - took)} too little\n\n"
        f"{_timeline(transfers, short[[np.argmin(durations)]])}"
    )


def under_floor(ceiling: Bounds, transfers: Transfers, busy: float) -> str:
    """The mean rate while busy, against the floor."""
    moved = float(transfers.nbytes.sum())
    return (
        f"{plural(len(transfers), 'transfer')} moved {format_size(moved)} in the "
        f"{format_duration(busy)} during which any was in flight: "
        f"{format_rate(moved / busy, ceiling.floor_unit)}, "
        f"{format_factor(moved / busy / (ceiling.floor or 1))} {_the_floor(ceiling)}\n\n"
        f"{_timeline(transfers, np.arange(len(transfers)))}"
    )


def floor_not_judged(ceiling: Bounds, transfers: Transfers, busy: float, resolution: float) -> str:
    """Why these times cannot show whether the link was too slow."""
    took = f"only {format_duration(busy)}" if busy else "no time at all"
    clock = f", on a clock with a resolution of {format_duration(resolution)}" if resolution else ""
    return (
        f"{_the_floor(ceiling)} could not be judged: {plural(len(transfers), 'transfer')} took "
        f"{took}{clock}. Record each transfer's start and end, on a finer clock."
    )


def bytes_and_seconds(transfers: Transfers, chosen: Indices) -> tuple[float, float]:
    """What the chosen transfers moved, and the time from their first start to their last end."""
    took = transfers.end[chosen].max() - transfers.start[chosen].min()
    return float(transfers.nbytes[chosen].sum()), float(took)


def format_factor(ratio: float) -> str:
    """Give "3.0 times" or "1.0010 times", with enough digits to tell it from 1 and from 0."""
    if ratio >= 100:
        return f"{ratio:,.0f} times"
    distance = min(abs(ratio - 1), ratio) or 1
    decimals = 1 - math.floor(math.log10(distance * 1.001))
    return f"{ratio:.{min(max(decimals, 1), 12)}f} times"


def _against_the_limit(ceiling: Bounds, moved: float, took: float, resolution: float) -> str:
    """The end of the headline. Its factor allows for all that the ceiling allows for."""
    limit = f"the limit of {format_rate(ceiling.limit, ceiling.limit_unit, _AS_WRITTEN)}"
    after = f", after {format_duration(ceiling.latency)} of latency," if ceiling.latency else ""
    seconds = took + resolution
    factor = format_factor(ceiling.factor(moved, seconds)) if seconds else None
    extras = [f"a burst of {format_size(ceiling.burst)}"] if ceiling.burst else []
    if resolution > took / 1000:
        extras.append(f"{format_duration(resolution)} more for the clock")
    if extras and (allowed := ceiling.allowed_bytes(seconds)):
        return (
            f". With {' and '.join(extras)}, {limit}{after} allows {format_size(allowed)}: "
            f"this is {format_factor(moved / allowed)} as much"
        )
    if ceiling.latency:
        needed = format_duration(ceiling.latency + moved / ceiling.limit)
        return f". At {limit}{after} that takes {needed}" + (
            f", {factor} as long" if factor else ""
        )
    return f", {factor} {limit}" if factor else f", against {limit}"


def _the_floor(ceiling: Bounds) -> str:
    return f"the floor of {format_rate(ceiling.floor or 0, ceiling.floor_unit, _AS_WRITTEN)}"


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
        lines.append(f"{f'  #{i}':{margin}}{bar:{_WIDTH + 2}} {size:>10}   {transfers.sources[i]}")
    if len(rest := by_size[_ROWS:]):
        lines.append(
            f"  and {len(rest):,} more, {format_size(transfers.nbytes[rest].sum())} in all"
        )
    return "\n".join(line.rstrip() for line in lines)
