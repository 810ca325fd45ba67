"""Runs one test under the sanitizer, on a rank: from its first fixture to its last."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest
from mpi4py import MPI

from pytest_hpcinvariants.findings import finding_to_json, is_ignored
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.options import misuse
from pytest_hpcinvariants.plugins.ranks import LEFT_COLLECTIVE, LEFT_TRAFFIC
from pytest_hpcinvariants.sanitizer import listening as interception
from pytest_hpcinvariants.sanitizer.end_of_test import announce_failure, end
from pytest_hpcinvariants.sanitizer.session import Session

_NAME = "hpcinvariants-sanitizer"
_MAX_LEFTOVERS = 200


@contextlib.contextmanager
def sanitizing(item: pytest.Item, fixtures: dict[object, object]) -> Iterator[None]:
    plugins = item.config.pluginmanager
    if not plugins.has_plugin(_NAME):
        plugins.register(_Run(fixtures), _NAME)
    run: Any = plugins.get_plugin(_NAME)
    run.is_wanted = True
    try:
        yield
    finally:
        interception.stop()
        run.is_wanted, run.session = False, None


class _Run:
    """Registered at the first sanitized test, so that a run with none has none of these hooks."""

    def __init__(self, fixtures: dict[object, object]) -> None:
        self._fixtures = fixtures
        self._has_run = self._is_in_call = False
        self.is_wanted = False
        self.session: Session | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._has_run = False
        if self.is_wanted and MPI.Is_initialized():
            self._start(item)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        session = self.session
        if session is None or request.scope == "function":
            return (yield)
        before, session.owner = session.owner, fixturedef
        try:
            return (yield)
        finally:
            session.owner = before

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if self.is_wanted and self.session is None:
            if not MPI.Is_initialized():
                misuse(
                    item,
                    "the sanitizer needs MPI to be running before the test's body: start it in a "
                    "fixture (comm does), or mark the test mpi(sanitize=False)",
                )
            self._start(item)
        self._has_run = self._is_in_call = True
        try:
            return (yield)
        finally:
            self._is_in_call = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        has_failed = call.excinfo is not None and (report.failed or hasattr(report, "wasxfail"))
        # A failed subtest is reported this way too, in the middle of a call that goes on.
        if self.session is not None and has_failed and not self._is_in_call:
            announce_failure(self.session)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        session = self.session
        if session is None:
            return (yield)
        try:
            return (yield)
        except BaseException:
            announce_failure(session)
            raise
        finally:
            self._end(item, session)

    def _start(self, item: pytest.Item) -> None:
        try:
            self.session = interception.start()
        except interception.InterceptionError as error:
            misuse(item, str(error))

    def _end(self, item: pytest.Item, session: Session) -> None:
        ending = end(session, [*self._fixtures, *self._fixtures.values()])
        interception.stop()
        checks = checks_for(item)
        if session.calls_made:
            checks.count("MPI calls checked", session.calls_made)
        leftovers = [each for each in ending.leftovers if not is_ignored(each.rule)]
        item.config.stash[LEFT_TRAFFIC] = ending.is_dirty
        item.config.stash[LEFT_COLLECTIVE] = ending.has_half_a_collective
        data = {
            "saw_nothing": self._has_run and not session.calls_made,
            "findings": [finding_to_json(finding) for finding in ending.findings],
            "leftovers": sorted(leftovers, key=lambda e: e.rule == "handle-leak")[:_MAX_LEFTOVERS],
        }
        checks.across_ranks("sanitizer", data)
