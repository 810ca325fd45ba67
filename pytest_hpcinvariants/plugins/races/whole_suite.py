"""`--hpc-races`: searches the tests that have no marker.

Each test first runs exactly as usual. If it passed, and used a thread or a timer, it is then
searched in a forked copy of the process: after its own fixtures are torn down, and while the wider
ones still stand. Its reports are held back until then, so that a race can fail its call phase.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Generator

import pytest

from pytest_hpcinvariants.findings import Finding, InvariantError, InvariantWarning, Report
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.payload import payload_of
from pytest_hpcinvariants.plugins.races.repeatable import repeatable
from pytest_hpcinvariants.plugins.races.reporting import NotSearched, count_not_searched, summarize
from pytest_hpcinvariants.plugins.ranks import WORLD
from pytest_hpcinvariants.races.explorer import Explorer, SearchOutcome
from pytest_hpcinvariants.races.judging.explaining import ScheduleFailure
from pytest_hpcinvariants.races.runtime.isolation import ForkFailed, run_forked
from pytest_hpcinvariants.races.settings import RaceSettings
from pytest_hpcinvariants.races.sightings import Sightings

# A search stops by itself after a few seconds. This is for one that is stuck.
_LONGEST_SECONDS = 30
_REASONS = {
    "nothing-checked": NotSearched.NOTHING_TO_VARY,
    "uncontrolled": NotSearched.UNCONTROLLED,
    "nondeterministic": NotSearched.UNREPEATABLE,
}


@dataclasses.dataclass
class _UnmarkedTest:
    item: pytest.Function
    sightings: Sightings = dataclasses.field(default_factory=Sightings)
    passed: bool = False
    result: SearchOutcome | tuple[NotSearched, str] = (NotSearched.DID_NOT_PASS, "")


class WholeSuite:
    """The plugin that `--hpc-races` registers."""

    def __init__(self) -> None:
        self._running: _UnmarkedTest | None = None

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> object:
        is_taken = any(map(item.get_closest_marker, ("deadline_race", "mpi")))
        if is_taken or WORLD in item.config.stash or not isinstance(item, pytest.Function):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        test = self._running = _UnmarkedTest(item)
        try:
            reports = pytest_private.run_unreported(item, nextitem)
        finally:
            self._running = None
        _add_result(test, next((r for r in reports if r.when == "call"), reports[0]))
        for report in reports:
            # A finding is a property of the JUnit file, which reads them from the last report.
            report.user_properties = list(item.user_properties)
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        return (yield from self._watching())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        return (yield from self._watching())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        test = self._running
        if test is not None and report.when == "call":
            test.passed = report.passed and not hasattr(report, "wasxfail")
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        test = self._running
        if test is not None and test.passed and test.sightings.anything:
            # Fixtures such as `tmp_path` remove entries that their next teardown needs again.
            stash = dict(pytest_private.stash_entries(test.item))
            pytest_private.add_last_finalizer(test.item, lambda: _search(test, stash))
        elif test is not None and test.passed:
            test.result = NotSearched.NOTHING_TO_VARY, ""

    def _watching(self) -> Generator[None, None, None]:
        if self._running is None:
            return (yield)
        with self._running.sightings:
            return (yield)


def _search(test: _UnmarkedTest, stash: dict[object, object]) -> None:
    def search() -> SearchOutcome | tuple[NotSearched, str]:
        pytest_private.stash_entries(test.item).update(stash)
        try:
            with repeatable(test.item) as stages:
                return _portable(Explorer(stages, RaceSettings(), unmarked=True).search())
        except (pytest.skip.Exception, pytest.fail.Exception) as error:
            return NotSearched.UNREPEATABLE, f"a later run ended with: {error}"

    hooks = test.item.config.hook
    if hasattr(hooks, "pytest_timeout_cancel_timer"):  # Its limit is for one run of the test.
        hooks.pytest_timeout_cancel_timer(item=test.item)
    try:
        test.result = run_forked(search, _LONGEST_SECONDS)
    except ForkFailed as error:
        test.result = NotSearched.UNCONTROLLED, str(error)


def _portable(outcome: SearchOutcome) -> SearchOutcome | tuple[NotSearched, str]:
    """Only text can leave the copy."""
    if outcome.failure is None:
        return outcome
    finding = outcome.failure.finding
    headline = finding.message.splitlines()[0].rstrip(":")
    if finding.rule in _REASONS:
        return _REASONS[finding.rule], headline * (finding.rule != "nothing-checked")
    if outcome.schedules == 1:
        detail = f"it fails when run again, on the virtual clock ({finding.location}): {headline}"
        return NotSearched.UNREPEATABLE, detail
    return dataclasses.replace(outcome, failure=ScheduleFailure(finding))


def _add_result(test: _UnmarkedTest, report: pytest.TestReport) -> None:
    item, result = test.item, test.result
    checks = checks_for(item)
    earlier = payload_of(report)
    if isinstance(result, tuple):
        count_not_searched(item, *result)
    else:
        report.sections.append(("Captured deadline_race call", summarize(item, result, True)))
        if result.failure is not None:
            _enforce(item, result.failure.finding, report)
    checks.add_from_rank(earlier)
    checks.move_to(report)
    merged = payload_of(report)
    merged.findings[:0] = earlier.findings
    merged.attach_to(report)


def _enforce(item: pytest.Item, finding: Finding, report: pytest.TestReport) -> None:
    with warnings.catch_warnings():
        # A suite's own `filterwarnings = error` was not written with our warnings in mind.
        is_named = any(category is InvariantWarning for _, _, category, _, _ in warnings.filters)
        if not is_named and "error" not in (item.config.getoption("pythonwarnings", None) or ()):
            warnings.simplefilter("always", InvariantWarning)
        try:
            checks_for(item).enforce(Report([finding]))
        except InvariantError as error:
            checks_for(item).record(error.findings)
            report.outcome, report.longrepr = "failed", str(error)
        except InvariantWarning as warning:
            report.outcome, report.longrepr = "failed", str(warning)
