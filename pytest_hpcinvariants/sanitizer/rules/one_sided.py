"""Rules about what one-sided calls do to their target's window."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.sanitizer.rules.messages import types_differ
from pytest_hpcinvariants.sanitizer.rules.wording import describe, finding
from pytest_hpcinvariants.sanitizer.state.records import Access, Call, Payload
from pytest_hpcinvariants.units import format_size

_VERBS = {
    "write": "writes",
    "read": "reads",
    "atomic write": "accumulates into",
    "atomic read": "reads",
}
_MAY_MEET = ({"read", "atomic read"}, {"atomic write", "atomic read"})


def outside_window(
    call: Call, target: int, low: int, high: int, size: int, unit: int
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


def target_type_mismatch(call: Call, origin: Payload, target: Payload) -> Finding | None:
    if not types_differ(origin, target):
        return None
    return finding(
        "type-mismatch",
        f"rank {call.rank} names another type for the target than for the origin",
        [(call, f"has {describe(origin)} at the origin and {describe(target)} at the target")],
        "MPI converts nothing. Use one type for both.",
    )


def conflict(target: int, accesses: Sequence[Access], window_name: str) -> Finding | None:
    """The first conflict among one epoch's accesses to one rank's window."""
    spans = sorted((*span, index) for index, each in enumerate(accesses) for span in each.spans)
    furthest: dict[str, tuple[int, Access]] = {}
    for start, end, index in spans:
        access = accesses[index]
        for kind, (reach, other) in furthest.items():
            if reach > start and not any({kind, access.kind} <= each for each in _MAY_MEET):
                return finding(
                    "rma-conflict",
                    f"two accesses in one fence epoch meet at bytes {start:,} to "
                    f"{min(end, reach):,} of rank {target}, in {window_name}",
                    [(each.call, f"{_VERBS[each.kind]} them") for each in (other, access)],
                    "Their order is undefined, even from one rank. Put a Fence between them, or "
                    "use Accumulate for both.",
                    other_ranks=[target],
                )
        if access.kind not in furthest or end > furthest[access.kind][0]:
            furthest[access.kind] = (end, access)
    return None
