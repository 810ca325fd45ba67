"""Rules about the life of a request, apart from one that is never completed."""

from __future__ import annotations

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.sanitizer.rules.wording import finding
from pytest_hpcinvariants.sanitizer.state.records import Caller


def never_started(call: Caller, made_by: Caller) -> Finding:
    return finding(
        "request-misuse",
        f"rank {call.rank} completes a persistent request that was never started",
        [(call, "returns at once, and nothing has been sent or received"), (made_by, "made it")],
        "That is legal, but usually means that Start or Startall is missing.",
        "warning",
    )


def started_again(call: Caller, earlier: Caller) -> Finding:
    return finding(
        "request-misuse",
        f"rank {call.rank} starts a persistent request that is still active",
        [(call, "starts it again"), (earlier, "started it")],
        "The call was not made. Wait for the request between two starts.",
    )


def copy_used_early(call: Caller, started_by: Caller) -> Finding:
    return finding(
        "request-misuse",
        f"rank {call.rank} uses a communicator that is still being made",
        [(call, "uses it"), (started_by, "is not complete")],
        "The call was not made. Wait for the request from Idup first.",
    )


def collective_freed(call: Caller, started_by: Caller) -> Finding:
    return finding(
        "request-misuse",
        f"rank {call.rank} frees or cancels the request of a collective that is not complete",
        [(call, "is not allowed for it"), (started_by, "started it")],
        "The call was not made. Only a wait or a test can end a nonblocking collective.",
    )


def receive_freed(call: Caller, started_by: Caller) -> Finding:
    return finding(
        "request-misuse",
        f"rank {call.rank} frees the request of a receive that is not complete",
        [(call, "frees it"), (started_by, "started it")],
        "Nothing can then tell when the buffer is filled. Wait for it, or Cancel it first.",
        "warning",
    )
