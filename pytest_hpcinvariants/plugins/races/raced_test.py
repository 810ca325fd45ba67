"""Runs a marked test once for each schedule, and gives pytest one result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import pytest

from pytest_hpcinvariants.findings import InvariantError, Report, is_ignored
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.races.keys import REPLAY
from pytest_hpcinvariants.plugins.races.repeatable import repeatable
from pytest_hpcinvariants.plugins.races.reporting import summarize
from pytest_hpcinvariants.races.explorer import Explorer
from pytest_hpcinvariants.races.judging.explaining import ScheduleFailure
from pytest_hpcinvariants.races.settings import RaceSettings


class RacedTest:
    """Turns a test's call phase into a search, or into the replay of one schedule."""

    def __init__(self, item: pytest.Function, settings: RaceSettings) -> None:
        self._item = item
        self._settings = settings

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Hold back the function-scoped fixtures, and have the call phase run the search."""
        item = self._item
        if item.config.getoption("setuponly", False):
            yield
            return
        with pytest_private.only_wider_fixtures(item):
            yield
        vars(item)["runtest"] = self._explore
        item.addfinalizer(lambda: vars(item).pop("runtest", None))

    def _explore(self) -> None:
        item = self._item
        del vars(item)["runtest"]
        token = item.config.stash.get(REPLAY, None)
        is_unmarked = item.get_closest_marker("deadline_race") is None
        with repeatable(item) as test:
            explorer = Explorer(test, self._settings, is_unmarked)
            outcome = explorer.search() if token is None else explorer.replay(token)
        summarize(item, outcome)
        if outcome.failure is not None:
            self._fail(outcome.failure)

    def _fail(self, failure: ScheduleFailure) -> None:
        if failure.is_ordinary and failure.error is not None:
            # Raised as it is, for `xfail(raises=)`, and so that no ignored rule can hide it.
            self._item.add_report_section("call", "schedule", failure.finding.message)
            raise failure.error
        if failure.finding.severity == "warning" or is_ignored(failure.finding.rule):
            checks_for(self._item).enforce(Report([failure.finding]))
            return
        error = InvariantError([failure.finding])
        if failure.error is not None:
            error.__cause__ = failure.error.__cause__
            error.__context__ = failure.error.__context__
            error.__suppress_context__ = failure.error.__suppress_context__
        # With the user's traceback, so that the report and --pdb open at the user's line.
        raise error.with_traceback(failure.traceback)
