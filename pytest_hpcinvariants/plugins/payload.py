"""What our checks add to a pytest report.

Reports travel from ranks to the controller, and from xdist's workers to the terminal. So whatever
must outlive a test rides on its report, and is read there whichever process made it.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import pytest

from pytest_hpcinvariants.findings import Finding, finding_from_json, finding_to_json

#: The report's attribute. It holds plain data, which is all that xdist can carry.
ATTRIBUTE = "hpcinvariants"


@dataclasses.dataclass
class Payload:
    findings: list[Finding] = dataclasses.field(default_factory=list)
    #: Figures of the end-of-run summary, by label.
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    #: Lines of the end-of-run summary.
    notes: list[str] = dataclasses.field(default_factory=list)
    #: A rank's data for the checks that need all ranks, by the name of the check's judge.
    for_judges: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Data for the checks that need the whole run, by topic.
    for_run: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Payload:
        findings = [finding_from_json(each) for each in fields.get("findings", ())]
        counts = collections.Counter[str](fields.get("counts", {}))
        return cls(**{**fields, "findings": findings, "counts": counts})

    def attach_to(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        findings = [finding_to_json(finding) for finding in self.findings]
        fields = {**vars(self), "findings": findings, "counts": dict(self.counts)}
        if fields := {name: value for name, value in fields.items() if value}:
            setattr(report, ATTRIBUTE, fields)


def payload_of(report: pytest.TestReport | pytest.CollectReport) -> Payload:
    return Payload.from_json(getattr(report, ATTRIBUTE, {}))
