"""Arguments that the standard forbids, and that some MPI library lets through."""

from __future__ import annotations

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.sanitizer.rules.wording import finding
from pytest_hpcinvariants.sanitizer.state.records import Caller


def invalid(call: Caller, name: str, value: object, allowed: str) -> Finding:
    return finding(
        "invalid-argument",
        f"rank {call.rank} gives {call.method} a value of {name} that MPI does not allow",
        [(call, f"has {name}={value}")],
        f"The call was not made. It takes {allowed}.",
    )
