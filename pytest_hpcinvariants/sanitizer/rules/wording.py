"""The form that every finding of the sanitizer has."""

from __future__ import annotations

import linecache
import textwrap
from collections.abc import Iterable

from pytest_hpcinvariants.findings import Finding, Severity
from pytest_hpcinvariants.sanitizer.state.records import PICKLE, Call, Payload
from pytest_hpcinvariants.units import format_size
from pytest_hpcinvariants.wording import format_ranks, plural

_MAX_SIDES = 12
_WIDTH = 88


def finding(
    rule: str,
    headline: str,
    sides: Iterable[tuple[Call, str]],
    advice: str,
    severity: Severity = "error",
    other_ranks: Iterable[int] = (),
) -> Finding:
    """Each side is a call and what to say of it. Ranks with the same side are shown together."""
    grouped: dict[tuple[Call, str], list[int]] = {}
    for call, remark in sides:
        grouped.setdefault((call._replace(rank=0), remark), []).append(call.rank)
    lines = []
    for (call, remark), ranks in list(grouped.items())[:_MAX_SIDES]:
        lines.append(f"  {format_ranks(ranks)}, {call.location}: {call.method} {remark}".rstrip())
        if source := linecache.getline(call.file, call.line).strip():
            lines.append(f"      {source}")
    if len(grouped) > _MAX_SIDES:
        lines.append(f"  and {len(grouped) - _MAX_SIDES:,} more")
    involved = {rank for ranks in grouped.values() for rank in ranks}.union(other_ranks)
    message = "\n".join([headline, "", *lines, "", textwrap.fill(advice, _WIDTH)])
    return Finding(
        rule, message, severity, tuple(sorted(involved)), next(iter(grouped))[0].location
    )


def describe(payload: Payload | None, rank: int = 0) -> str:
    """Such as "8 float64". `rank` picks one of a collective's counts."""
    if payload is None:
        return "a message"
    if payload.runs == PICKLE:
        return "a pickled object"
    size, items = format_size(payload.nbytes(rank)), payload.items(rank)
    if not payload.runs:
        return size
    if len(payload.runs) == 1:
        name, length = payload.runs[0]
        return plural(items * length, name) if name == "byte" else f"{items * length:,} {name}"
    fields = ", ".join(f"{length} {name}" for name, length in payload.runs[:4])
    return f"{items:,} of ({fields}{', ...' if payload.runs[4:] else ''})"
