import pickle

import pytest

from pytest_hpcinvariants import Finding, InvariantError, Report
from pytest_hpcinvariants.findings import ignoring
from pytest_hpcinvariants.wording import format_ranks

ERROR = Finding("padding", "slot 7 changed", location="solver.py:3")
WARNING = Finding("handle-leak", "never freed", severity="warning")


def test_warnings_leave_a_report_ok():
    report = Report([WARNING])
    assert report.ok
    assert report
    report.raise_for_errors()


def test_errors_raise_an_assertion_error_that_shows_rule_and_place():
    report = Report([WARNING, ERROR])
    assert not report
    with pytest.raises(AssertionError) as caught:
        report.raise_for_errors()
    assert str(caught.value) == "[padding] slot 7 changed\n  at solver.py:3"


def test_an_ignored_rule_raises_only_outside_the_block():
    with ignoring(["padding"]):
        Report([ERROR]).raise_for_errors()
    with pytest.raises(InvariantError):
        Report([ERROR]).raise_for_errors()


def test_an_error_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(InvariantError([ERROR]))).findings == [ERROR]


def test_ranks_are_named_in_bounded_space():
    assert format_ranks([2]) == "rank 2"
    assert format_ranks([3, 0, 1]) == "ranks 0-1,3"
    assert format_ranks(range(0, 1000, 2)) == "ranks 0,2,4,6,...,998 (500 ranks)"
