"""Rules about one rank's calls on a file. `conflicts` has those about ranks that meet in one."""

from __future__ import annotations

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.sanitizer.rules.messages import types_differ
from pytest_hpcinvariants.sanitizer.rules.wording import describe, finding
from pytest_hpcinvariants.sanitizer.state.records import Caller, Signature


def still_pending(call: Caller, pending: Caller) -> Finding:
    return finding(
        "request-leak",
        f"rank {call.rank} calls {call.method} on a file while an access is not complete",
        [(call, "comes too early"), (pending, "is not complete")],
        "Wait for each nonblocking read or write first, and end each split one.",
    )


def contradicted_view(call: Caller, held: Signature, etype: Signature) -> Finding | None:
    if not types_differ(held, etype._replace(count_=max(1, held.nbytes // max(1, etype.size)))):
        return None
    return finding(
        "type-mismatch",
        f"rank {call.rank} accesses a file with another type than its view has",
        [(call, f"has {describe(held)}, in a view whose etype is {describe(etype)}")],
        "MPI converts nothing, and offsets count in the etype. Use one type for both.",
    )
