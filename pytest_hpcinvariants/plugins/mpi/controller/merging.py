"""Merges what the ranks said about one test into one result."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import pytest

from pytest_hpcinvariants.findings import Finding, InvariantError, Report
from pytest_hpcinvariants.mpi.channel import Message
from pytest_hpcinvariants.mpi.diagnosis import describe_positions, group_ranks, stray_finding
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.checks import checks_for, judge_named
from pytest_hpcinvariants.plugins.mpi.controller.attempt import Attempt
from pytest_hpcinvariants.plugins.mpi.controller.pool import GRACE_SECONDS
from pytest_hpcinvariants.plugins.mpi.controller.rank_setup import DEBUGGER_ADVICE
from pytest_hpcinvariants.plugins.mpi.controller.rendering import (
    Explanation,
    deserialize,
    merge_sections,
)
from pytest_hpcinvariants.plugins.payload import ATTRIBUTE, Payload
from pytest_hpcinvariants.units import format_duration
from pytest_hpcinvariants.wording import format_ranks, plural

When = Literal["setup", "call", "teardown"]
Outcome = Literal["passed", "failed", "skipped"]
Said = list[tuple[int, Message]]

_PHASES: list[When] = ["setup", "call", "teardown"]
_KEYWORDS = pytest.StashKey[dict[str, Any]]()


def new_report(item: pytest.Item, when: When, outcome: Outcome, longrepr: Any) -> pytest.TestReport:
    if _KEYWORDS not in item.stash:
        item.stash[_KEYWORDS] = dict.fromkeys(item.keywords, 1)
    keywords = item.stash[_KEYWORDS]
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, longrepr, when)


class Verdict:
    def __init__(self, item: pytest.Item, attempt: Attempt, exit_trouble: str | None) -> None:
        self._item = item
        self._attempt = attempt
        self._exit_trouble = exit_trouble
        self._checks = checks_for(item)
        self._said: Said = [
            (rank, report) for rank, record in attempt.records.items() for report in record.reports
        ]
        self._stranding_told = False

    def reports(self) -> list[pytest.TestReport]:
        self._gather_findings()
        subtests = self._subtests()
        body = self._body(sum(report.failed for report in subtests))
        reports = []
        if body is None or body.when == "call":
            reports = [new_report(self._item, "setup", "passed", None), *subtests]
        reports += [*filter(None, [body]), self._teardown()]
        self._checks.move_to(body or reports[-1])
        for report in reports:
            if report not in subtests:
                self._fill_in(report)
        return reports

    def _body(self, failed_subtests: int) -> pytest.TestReport | None:
        """The report that decides the test: of its call, or of a set-up that ended it."""
        failed, xfailed, skipped = (
            self._with(outcome, "setup", "call") for outcome in ("failed", "xfailed", "skipped")
        )
        fault, finding_error = self._fault(), self._judge()
        explanation = Explanation(self._item)
        explanation.add_failures(failed)
        for text in filter(None, [fault, finding_error]):
            explanation.add_text(text)
        if failed_subtests:
            explanation.add_text(f"contains {plural(failed_subtests, 'failed subtest')}")
        if failed or failed_subtests:
            return self._failure(_phase_of(failed), explanation)
        if fault or finding_error:
            xfail = self._xfail_covering("crashes" if fault else "findings")
            return self._failure("call", explanation, xfail["reason"] if xfail else None)
        if xfailed:
            explanation.add_failures(xfailed)
            return self._failure(_phase_of(xfailed), explanation, xfailed[0][1]["reason"])
        if len(skipped) == len(self._attempt.records):
            when: When = "call" if self._with("skipped", "call") else "setup"
            return new_report(self._item, when, "skipped", tuple(skipped[0][1]["longrepr"]))
        if not self._everyone_ran_the_call(skipped):
            return None
        if skipped:
            self._checks.note(f"passed, but {_describe_skips(skipped)}")
        return self._pass()

    def _pass(self) -> pytest.TestReport:
        xfails = [record.xfail for record in self._attempt.records.values() if record.xfail]
        if strict := next((xfail for xfail in xfails if xfail["strict"]), None):
            return new_report(self._item, "call", "failed", f"[XPASS(strict)] {strict['reason']}")
        report = new_report(self._item, "call", "passed", None)
        if xfails:
            report.wasxfail = xfails[0]["reason"]
        return report

    def _teardown(self) -> pytest.TestReport:
        failed, xfailed = self._with("failed", "teardown"), self._with("xfailed", "teardown")
        if not failed and not xfailed:
            return new_report(self._item, "teardown", "passed", None)
        explanation = Explanation(self._item)
        explanation.add_failures(failed or xfailed)
        return self._failure("teardown", explanation, None if failed else xfailed[0][1]["reason"])

    def _failure(
        self, when: When, explanation: Explanation, xfail_reason: str | None = None
    ) -> pytest.TestReport:
        if self._attempt.stop == "stranded" and not self._stranding_told:
            self._stranding_told = True
            explanation.add_text(
                f"{format_duration(GRACE_SECONDS)} later some ranks were still busy, and were "
                f"stopped:\n{self._positions(but=[r for r, _ in self._with_trouble()])}"
            )
        if any(self._item.config.getoption(option, False) for option in ("usepdb", "trace")):
            explanation.add_text(DEBUGGER_ADVICE)
        outcome: Outcome = "failed" if xfail_reason is None else "skipped"
        report = new_report(self._item, when, outcome, explanation.longrepr())
        if xfail_reason is not None:
            report.wasxfail = xfail_reason
        return report

    def _fault(self) -> str | None:
        """Words for a death, a timeout or a bad exit."""
        attempt = self._attempt
        if attempt.stop == "death":
            others = self._positions(but=attempt.dead)
            return attempt.deaths + (f"\n\nMeanwhile:\n{others}" if others else "")
        if attempt.stop == "timeout":
            skipped = self._with("skipped", "setup", "call")
            cause = (
                f"The likely cause: {_describe_skips(skipped)}, and the others wait for it. "
                "Skip on all ranks or on none."
                if skipped
                else "If it only needs longer, raise the marker's timeout= or --hpc-timeout."
            )
            timeout = format_duration(attempt.timeout)
            return f"Timeout: the test did not end within {timeout}.\n{self._positions()}\n{cause}"
        return self._exit_trouble

    def _positions(self, but: Sequence[int] = ()) -> str:
        statuses = {
            rank: record.status
            for rank, record in self._attempt.records.items()
            if record.status is not None
            and rank not in self._attempt.dead
            and not (rank in but and record.status.get("phase") == "finished")
        }
        return describe_positions(statuses)

    def _judge(self) -> str | None:
        """Run the checks that need all ranks' data."""
        if self._attempt.stop is not None or self._with_trouble():
            return None
        shared: dict[str, dict[int, Any]] = {}
        for rank, report in self._said:
            for judge, data in (
                report.get("extra", {}).get(ATTRIBUTE, {}).get("for_judges", {}).items()
            ):
                shared.setdefault(judge, {})[rank] = data
        records = self._attempt.records
        strays = {
            rank: r.done["strays"] for rank, r in records.items() if r.done and r.done["strays"]
        }
        findings: list[Finding] = []
        try:
            for judge, by_rank in shared.items():
                findings += judge_named(self._item.config, judge)(self._item, by_rank).findings
            # The sanitizer's finding of the same rule knows the sender's line.
            if strays and all(finding.rule != "unreceived-message" for finding in findings):
                findings.append(stray_finding(strays))
            self._checks.enforce(Report(findings))
        except InvariantError as error:
            self._checks.record(error.findings)
            return str(error)
        except (Exception, pytest.fail.Exception) as error:  # bad data, or -W error
            return f"{type(error).__name__}: {error}"
        return None

    def _xfail_covering(self, what: str) -> Message | None:
        ranks = self._attempt.dead or self._attempt.records
        xfails = (self._attempt.records[rank].xfail for rank in ranks)
        return next((xfail for xfail in xfails if xfail and xfail[what]), None)

    def _everyone_ran_the_call(self, skipped: Said) -> bool:
        """False under --setup-only, and if a failed teardown had us stop a rank before that."""
        through = {rank for rank, _ in [*skipped, *self._with("passed", "call")]}
        return all(
            rank in through or (record.status or {}).get("phase") in ("teardown", "finished")
            for rank, record in self._attempt.records.items()
        )

    def _subtests(self) -> list[pytest.TestReport]:
        by_name: dict[str, Said] = {}
        for rank, each in self._said:
            if each["when"] == "subtest":
                by_name.setdefault(each["name"], []).append((rank, each))
        merged = []
        for said in by_name.values():
            order = ["failed", "xfailed", "passed", "skipped"]
            _, worst = min(said, key=lambda pair: order.index(pair[1]["outcome"]))
            data = {**worst["serialized"], "nodeid": self._item.nodeid, "longrepr": None}
            data = {key: value for key, value in data.items() if key != ATTRIBUTE}
            report = deserialize(self._item.config, data)
            report.location, report.sections = self._item.location, []
            pytest_private.restore_subtest_labels(report, data)
            if worst["outcome"] == "skipped":
                report.longrepr = tuple(worst["longrepr"])
            elif worst["outcome"] != "passed":
                explanation = Explanation(self._item)
                explanation.add_failures([p for p in said if p[1]["outcome"] == worst["outcome"]])
                report.longrepr = explanation.longrepr()
            merged.append(report)
        return merged

    def _gather_findings(self) -> None:
        made: list[tuple[int, Finding]] = []
        for rank, report in self._said:
            payload = Payload.from_json(report.get("extra", {}).get(ATTRIBUTE, {}))
            made += [(rank, finding) for finding in payload.findings]
            self._checks.add_from_rank(payload)
        self._checks.record(
            dataclasses.replace(finding, ranks=finding.ranks or tuple(sorted(set(ranks))))
            for finding, ranks in group_ranks(made).items()
        )
        for _, report in self._said:
            for name, value in report.get("properties", ()):
                if (name, value) not in self._item.user_properties:
                    self._item.user_properties.append((name, value))

    def _fill_in(self, report: pytest.TestReport) -> None:
        said = [each for _, each in self._said if each["when"] == report.when]
        if said:
            report.start = min(each["start"] for each in said)
            report.duration = max(each["duration"] for each in said)
        if report.when == "call" and self._attempt.stop is not None:
            report.duration = self._attempt.seconds
        report.stop = report.start + report.duration
        report.user_properties = list(self._item.user_properties)
        for each in reversed(said):
            extra = each.get("extra", {})
            vars(report).update((k, v) for k, v in extra.items() if k != ATTRIBUTE)
        if self._attempt.stop or any("sections" in each for _, each in self._said):
            report.sections = merge_sections(self._item.config, self._sections(report.when))

    def _sections(self, when: str | None) -> dict[int, list[Sequence[str]]]:
        """Like pytest's own, a report holds the output of its phase and those before."""
        phases = _PHASES[: _PHASES.index(when) + 1] if when in _PHASES else _PHASES
        culprits = [*self._attempt.dead, *(rank for rank, _ in self._with_trouble())]
        sections: dict[int, list[Sequence[str]]] = {}
        for rank in dict.fromkeys([*culprits, *self._attempt.records]):
            record = self._attempt.records[rank]
            own = [s for r in record.reports if r["when"] in phases for s in r.get("sections", ())]
            status = record.status or {}
            if any(status.get(stream) for stream in ("stdout", "stderr")):
                # Its keeper has all that it wrote, and it has told us only a part.
                own = [s for s in own if not s[0].startswith("Captured std")]
                own += [(f"Captured {s}", status[s]) for s in ("stdout", "stderr") if status[s]]
            sections[rank] = own
        return sections

    def _with(self, outcome: str, *phases: str) -> Said:
        return [(r, s) for r, s in self._said if s["outcome"] == outcome and s["when"] in phases]

    def _with_trouble(self) -> Said:
        return [(r, s) for r, s in self._said if s["outcome"] in ("failed", "xfailed")]


def _phase_of(failures: Said) -> When:
    return "setup" if any(report["when"] == "setup" for _, report in failures) else "call"


def _describe_skips(skipped: Said) -> str:
    reason = skipped[0][1]["longrepr"][2].removeprefix("Skipped: ")
    return f"{format_ranks(rank for rank, _ in skipped)} skipped ({reason})"
