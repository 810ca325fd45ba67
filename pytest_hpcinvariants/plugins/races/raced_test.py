"""Runs a marked test once for each schedule, and gives pytest one result."""

from __future__ import annotations

import contextlib
import fnmatch
import inspect
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_hpcinvariants.findings import InvariantError, is_ignored
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.options import misuse
from pytest_hpcinvariants.plugins.races.async_plugins import AsyncSupport
from pytest_hpcinvariants.plugins.races.keys import REPLAY, token_id
from pytest_hpcinvariants.plugins.races.repeater import Repeater
from pytest_hpcinvariants.races.explorer import Explorer, RaceSettings, SearchOutcome
from pytest_hpcinvariants.races.judging import ScheduleFailure
from pytest_hpcinvariants.wording import plural


class RacedTest:
    def __init__(self, item: pytest.Function, arguments: dict[str, Any]) -> None:
        try:
            self._settings = RaceSettings(**arguments)
        except ValueError as error:
            misuse(item, f"deadline_race: {error}")
        self._item = item
        self._repeater = Repeater(item)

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
        async_support = AsyncSupport()
        explorer = Explorer(
            [self._repeater.run, self._repeater.tear_down, async_support.close],
            self._is_test_file,
            self._settings,
            token_id(item),
            _ends_search,
        )
        token = item.config.stash.get(REPLAY, None)
        item.config.pluginmanager.register(async_support)
        try:
            with self._repeater.repeating():
                if token is None:
                    explorer.search()
                else:
                    explorer.replay(token.plan)
        finally:
            item.config.pluginmanager.unregister(async_support)
        self._summarize(explorer.outcome)
        if explorer.outcome.failure is not None:
            self._fail(explorer.outcome.failure)

    def _is_test_file(self, file: str) -> bool:
        item, path = self._item, Path(file)
        patterns = ["conftest.py", *item.config.getini("python_files")]
        functions = [item.function, *pytest_private.fixture_functions(item)]
        codes = (getattr(inspect.unwrap(function), "__code__", None) for function in functions)
        return (
            path == item.path
            or any(fnmatch.fnmatch(file, f"*/{p}") if "/" in p else path.match(p) for p in patterns)
            or any(code is not None and code.co_filename == file for code in codes)
        )

    def _summarize(self, outcome: SearchOutcome) -> None:
        checks = checks_for(self._item)
        checks.count("schedules explored", outcome.schedules)
        checks.count("deadlines injected", outcome.injected)
        if outcome.honest_timeouts:
            checks.count("honest timeouts", outcome.honest_timeouts)
        line = (
            f"{plural(outcome.schedules, 'schedule')}, "
            f"{plural(outcome.injected, 'deadline')} injected, "
            f"{plural(outcome.honest_timeouts, 'honest timeout')}"
        )
        if outcome.exhausted is not None and outcome.failure is None:
            extent = "exhausted" if outcome.exhausted else "bounded"
            checks.count(f"searches {extent}")
            line += f": {extent}"
            if not outcome.exhausted:
                checks.note(line)
        self._item.add_report_section("call", "deadline_race", line)

    def _fail(self, failure: ScheduleFailure) -> None:
        if failure.is_ordinary and failure.error is not None:
            # Raised as it is, for `xfail(raises=)`, and so that no ignored rule can hide it.
            self._item.add_report_section("call", "schedule", failure.finding.message)
            raise failure.error
        if is_ignored(failure.finding.rule):
            return
        error = InvariantError([failure.finding])
        if failure.error is not None:
            error.__cause__ = failure.error.__cause__
            error.__context__ = failure.error.__context__
            error.__suppress_context__ = failure.error.__suppress_context__
        # With the user's traceback, so that the report and --pdb open at the user's line.
        raise error.with_traceback(failure.traceback)


def _ends_search(error: BaseException) -> bool:
    """Whether it is meant for pytest, rather than a failure of the schedule."""
    if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception | pytest.exit.Exception):
        return True
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "pytest_timeout" for frame, _ in frames)
