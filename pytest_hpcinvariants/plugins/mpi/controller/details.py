"""The parts of a merged result that do not decide it: times, output, properties and the like."""

from __future__ import annotations

import collections
import dataclasses
import json
import sys
import warnings
from collections.abc import Sequence

import pytest

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.mpi.diagnosis import group_ranks
from pytest_hpcinvariants.plugins import payload, pytest_private
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.mpi import protocol
from pytest_hpcinvariants.plugins.mpi.controller.attempt import Attempt, Said
from pytest_hpcinvariants.plugins.mpi.controller.rendering import (
    Explanation,
    deserialize,
    merge_sections,
)

_PHASES = ["setup", "call", "teardown"]
_WORST_FIRST = ["failed", "xfailed", "passed", "skipped"]


def troubles(said: Said) -> list[tuple[int, protocol.Trouble]]:
    return [(rank, report.trouble) for rank, report in said if report.trouble is not None]


def gather(attempt: Attempt, said: Said) -> None:
    """Give the test the ranks' findings, properties and warnings, equal ones once."""
    checks = checks_for(attempt.item)
    made: list[tuple[int, Finding]] = []
    for rank, report in said:
        if report.payload:
            ours = payload.Payload.from_json(report.payload)
            made += [(rank, finding) for finding in ours.findings]
            checks.add_from_rank(ours)
    checks.record(
        dataclasses.replace(finding, ranks=finding.ranks or tuple(sorted(set(ranks))))
        for finding, ranks in group_ranks(made).items()
    )
    _gather_properties(attempt.item, said)
    _replay_warnings(attempt)


def subtests(item: pytest.Item, said: Said) -> list[pytest.TestReport]:
    by_name: dict[str, Said] = {}
    for rank, each in said:
        if each.when == "subtest":
            by_name.setdefault(each.name, []).append((rank, each))
    return [_merge_subtest(item, each) for each in by_name.values()]


def fill_in(report: pytest.TestReport, attempt: Attempt, said: Said) -> None:
    own = [each for _, each in said if each.when == report.when]
    if own:
        report.start = min(each.start for each in own)
        report.duration = max(each.duration for each in own)
    if report.when == "call" and attempt.stop is not None:
        report.duration = attempt.seconds
    report.stop = report.start + report.duration
    report.user_properties = list(attempt.item.user_properties)
    for each in reversed(own):
        vars(report).update(each.attributes or {})
    if attempt.stop or any(each.output or each.sections for _, each in said):
        report.sections = merge_sections(attempt.item.config, _sections(attempt, said, report.when))


def _merge_subtest(item: pytest.Item, said: Said) -> pytest.TestReport:
    _, worst = min(said, key=lambda pair: _WORST_FIRST.index(pair[1].outcome))
    data = {**(worst.serialized or {}), "nodeid": item.nodeid, "longrepr": None}
    data.pop(payload.ATTRIBUTE, None)
    report = deserialize(item.config, data)
    report.location, report.sections = item.location, []
    pytest_private.restore_subtest_labels(report, data)
    if worst.trouble is not None and worst.outcome == "skipped":
        report.longrepr = tuple(worst.trouble.longrepr)
    elif worst.trouble is not None:
        explanation = Explanation(item)
        explanation.add_failures(troubles([p for p in said if p[1].outcome == worst.outcome]))
        report.longrepr = explanation.longrepr()
    return report


def _gather_properties(item: pytest.Item, said: Said) -> None:
    """A property that one rank recorded twice stands twice."""
    if not any(report.properties for _, report in said):
        return
    # The controller's own come from collection, which the ranks went through too.
    own = [json.dumps(each, default=str) for each in item.user_properties]
    kept = collections.Counter(own)
    seen: collections.Counter[tuple[int, str]] = collections.Counter()
    for rank, report in said:
        for name, value in report.properties:
            text = json.dumps([name, value])
            seen[rank, text] += 1
            if seen[rank, text] > kept[text]:
                kept[text] += 1
                item.user_properties.append((name, value))


def _replay_warnings(attempt: Attempt) -> None:
    dones = (record.done for record in attempt.records.values() if record.done is not None)
    distinct = {tuple(vars(each).values()): each for done in dones for each in done.warnings}
    for warning in distinct.values():
        # Importing a module just for its warning class could start MPI in this process.
        category = getattr(sys.modules.get(warning.module), warning.category, None)
        text = warning.text
        if not (isinstance(category, type) and issubclass(category, Warning)):
            category, text = Warning, f"{warning.category}: {text}"
        message = warnings.WarningMessage(text, category, warning.filename, warning.line)
        where = {"when": "runtest", "nodeid": attempt.item.nodeid, "location": None}
        hook = attempt.item.ihook.pytest_warning_recorded
        hook.call_historic(kwargs={"warning_message": message, **where})


def _sections(attempt: Attempt, said: Said, when: str | None) -> dict[int, list[Sequence[str]]]:
    """Like pytest's own, a report holds the output of its phase and those before."""
    phases = _PHASES[: _PHASES.index(when) + 1] if when in _PHASES else _PHASES
    culprits = [*attempt.dead, *(r for r, each in said if each.outcome in ("failed", "xfailed"))]
    sections: dict[int, list[Sequence[str]]] = {}
    for rank in dict.fromkeys([*culprits, *attempt.records]):
        record = attempt.records[rank]
        reports = [report for report in record.reports if report.when in phases]
        state = record.state
        if state is not None and (state.stdout or state.stderr):
            # Its supervisor has all that it wrote, and it has told us only a part.
            whole = [("Captured stdout", state.stdout), ("Captured stderr", state.stderr)]
            sections[rank] = [s for r in reports for s in r.sections]
            sections[rank] += [section for section in whole if section[1]]
        else:
            sections[rank] = [s for r in reports for s in (*r.output, *r.sections)]
    return sections
