"""Rules about what one one-sided call does to its target. `conflicts` has those about two."""

from __future__ import annotations

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.sanitizer.rules.buffers import contradicts
from pytest_hpcinvariants.sanitizer.rules.messages import types_differ
from pytest_hpcinvariants.sanitizer.rules.wording import describe, finding
from pytest_hpcinvariants.sanitizer.state.records import Caller, Signature
from pytest_hpcinvariants.units import format_size


def outside_window(
    call: Caller, target: int, low: int, high: int, size: int, unit: int
) -> Finding | None:
    if low >= 0 and high <= size:
        return None
    return finding(
        "buffer-bounds",
        f"rank {call.rank} would reach outside the window of rank {target}",
        [(call, f"names bytes {low:,} to {high:,} of a window of {format_size(size)}")],
        f"The call was not made. Displacements count in that window's disp_unit, which is {unit}.",
        other_ranks=[target],
    )


def ends_differ(call: Caller, kind: str, origin: Signature, target: Signature) -> Finding | None:
    sides = [(call, f"has {describe(origin)} at the origin and {describe(target)} at the target")]
    if types_differ(origin, target):
        headline = f"rank {call.rank} names another type for the target than for the origin"
        return finding(
            "type-mismatch", headline, sides, "MPI converts nothing. Use one type for both."
        )
    sent, room = (target, origin) if kind == "read" else (origin, target)
    if sent.nbytes < room.nbytes and kind != "read":
        headline = f"rank {call.rank} names more of the target than it has data for"
        advice = "Libraries differ in what they then do with the rest. Use one count for both."
        return finding("buffer-bounds", headline, sides, advice, "warning")
    if sent.nbytes <= room.nbytes:
        return None
    headline = f"rank {call.rank} would move more data than the other end has room for"
    return finding(
        "buffer-bounds", headline, sides, "The call was not made. Use one count for both."
    )


def contradicted_window(
    call: Caller, target: int, named: Signature, held: str | None
) -> Finding | None:
    if not named.runs or len(named.runs) > 1 or not contradicts(named.runs[0][0], held):
        return None
    return finding(
        "type-mismatch",
        f"rank {call.rank} accesses the window of rank {target} as another type than it holds",
        [(call, f"has {describe(named)}, for a window that was made from an array of {held}")],
        "MPI converts nothing. For a window of mixed types, make it from array.view(np.uint8).",
        other_ranks=[target],
    )


def overlapping_target(call: Caller, kind: str, overlaps_itself: bool) -> Finding | None:
    if not (overlaps_itself and "write" in kind):
        return None
    return finding(
        "buffer-overlap",
        f"rank {call.rank} would write twice to the same bytes of a window",
        [(call, "has a target datatype whose blocks overlap")],
        "Which block's data stays is undefined. Check the count and the datatype.",
    )
