"""Rules about what a test leaves behind. They see every rank's leftovers at once."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pytest_hpcinvariants.findings import Finding, Severity
from pytest_hpcinvariants.sanitizer.rules.wording import finding
from pytest_hpcinvariants.sanitizer.state.records import Caller
from pytest_hpcinvariants.wording import plural

_MAX_OF_A_KIND = 100

#: For each kind of leftover: the rule, its noun, the headline, the advice and the severity.
_WORDS: dict[str, tuple[str, str, str, str, Severity]] = {
    "request": (
        "request-leak",
        "request",
        "the test left {} neither completed nor freed",
        "Keep each request, and Wait for it. One that is dropped takes its buffer with it, which "
        "MPI may still be using. A receive that is not needed takes Cancel and then Wait.",
        "error",
    ),
    "message": (
        "unreceived-message",
        "message",
        "the test left {} that no rank received",
        "A later receive could get such a message by mistake, and a larger one would block.",
        "error",
    ),
    "epoch": (
        "rma-epoch",
        "epoch",
        "the test left {} open on a window",
        "One-sided calls are complete only when their epoch is closed.",
        "error",
    ),
    "file": (
        "handle-leak",
        "file handle",
        "the test left {} that it never closed",
        "Call Close() on every rank. What was written may be lost without it.",
        "error",
    ),
    "handle": (
        "handle-leak",
        "MPI object",
        "the test made {} that it never freed",
        "Call Free(): nothing else does, and MPI has only so many.",
        "warning",
    ),
}


class Leftover(NamedTuple):
    """One thing that is left, and the call that it came from."""

    kind: Literal["request", "message", "epoch", "file", "handle"]
    call: Caller
    remark: str
    other_rank: int | None = None
    times: int = 1


def tallied(leftovers: Iterable[Leftover]) -> list[Leftover]:
    """With repeats counted, and no more of a kind than are worth sending."""
    by_kind = collections.defaultdict(list)
    for each, times in collections.Counter(leftovers).items():
        by_kind[each.kind].append(each._replace(times=times))
    return [each for same in by_kind.values() for each in same[:_MAX_OF_A_KIND]]


def left_behind(leftovers: Iterable[Leftover]) -> list[Finding]:
    by_kind: dict[str, list[Leftover]] = collections.defaultdict(list)
    for leftover in leftovers:
        by_kind[leftover.kind].append(leftover)
    return [
        finding(
            rule,
            headline.format(plural(sum(each.times for each in same), noun)),
            [
                (each.call, each.remark + (f" ({each.times:,} times)" if each.times > 1 else ""))
                for each in same
            ],
            advice,
            severity,
            [each.other_rank for each in same if each.other_rank is not None],
        )
        for kind, (rule, noun, headline, advice, severity) in _WORDS.items()
        if (same := by_kind[kind])
    ]
