"""Judges, in the controller, what the ranks' sanitizers found at the end of a test."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_hpcinvariants.findings import Report, finding_from_json
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.mpi import marker
from pytest_hpcinvariants.sanitizer.rules.leftovers import Leftover, left_behind
from pytest_hpcinvariants.sanitizer.state.records import Call


def judge(item: pytest.Item, by_rank: dict[int, Any]) -> Report:
    endings = [by_rank[rank] for rank in sorted(by_rank)]
    if marker.spec_of(item).sanitize and all(ending["saw_nothing"] for ending in endings):
        checks_for(item).note("the sanitizer saw no mpi4py call")
    findings = dict.fromkeys(finding_from_json(f) for ending in endings for f in ending["findings"])
    leftovers = [
        Leftover(rule, Call(*call), *rest)
        for ending in endings
        for rule, call, *rest in ending["leftovers"]
    ]
    return Report([*findings, *left_behind(leftovers)])
