"""Rules about what a test leaves behind. They see every rank's leftovers at once."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import NamedTuple

from pytest_hpcinvariants.findings import Finding, Severity
from pytest_hpcinvariants.sanitizer.rules.wording import finding
from pytest_hpcinvariants.sanitizer.state.records import Call
from pytest_hpcinvariants.wording import plural

_WORDS: dict[str, tuple[str, str, Severity]] = {
    "request-leak": (
        "the test left {} neither completed nor freed",
        "Keep each request, and Wait for it. One that is dropped takes its buffer with it, which "
        "MPI may still be using. A receive that is not needed takes Cancel and then Wait.",
        "error",
    ),
    "unreceived-message": (
        "the test left {} that no rank received",
        "A later receive could get such a message by mistake, and a larger one would block.",
        "error",
    ),
    "handle-leak": (
        "the test made {} that it never freed",
        "Call Free(): mpi4py does not, and MPI has only so many.",
        "warning",
    ),
}
_NOUNS = {"request-leak": "request", "unreceived-message": "message", "handle-leak": "MPI object"}


class Leftover(NamedTuple):
    rule: str
    call: Call
    remark: str
    other_rank: int | None = None
    times: int = 1


def tallied(leftovers: Iterable[Leftover]) -> list[Leftover]:
    return [each._replace(times=n) for each, n in collections.Counter(leftovers).items()]


def left_behind(leftovers: Iterable[Leftover]) -> list[Finding]:
    by_rule = collections.defaultdict(list)
    for leftover in leftovers:
        by_rule[leftover.rule].append(leftover)
    return [
        finding(
            rule,
            headline.format(plural(sum(each.times for each in by_rule[rule]), _NOUNS[rule])),
            [
                (each.call, each.remark + (f" ({each.times:,} times)" if each.times > 1 else ""))
                for each in by_rule[rule]
            ],
            advice,
            severity,
            [each.other_rank for each in by_rule[rule] if each.other_rank is not None],
        )
        for rule, (headline, advice, severity) in _WORDS.items()
        if by_rule[rule]
    ]
