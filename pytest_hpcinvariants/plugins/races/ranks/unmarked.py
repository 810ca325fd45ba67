"""On a rank, under `--hpc-races`: searches a test that has no `deadline_race` marker.

The test first runs exactly as usual, watched by a `Census`. If it passed on every rank and can be
controlled, it is then searched: after its own fixtures are torn down, while the wider ones stand.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator

import pytest

from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.races.ranks.keys import TOPIC
from pytest_hpcinvariants.plugins.races.ranks.raced_on_ranks import take_part
from pytest_hpcinvariants.plugins.races.reporting import NotSearched, count_not_searched, summarize
from pytest_hpcinvariants.plugins.ranks import WORLD
from pytest_hpcinvariants.plugins.sanitizer import _is_sanitized as is_sanitized
from pytest_hpcinvariants.races.backends.ranks.rank.census import Census
from pytest_hpcinvariants.races.explorer import SearchOutcome
from pytest_hpcinvariants.races.settings import RaceSettings

_REASONS = {
    "nothing-checked": NotSearched.NOTHING_TO_VARY,
    "uncontrolled": NotSearched.UNCONTROLLED,
    "nondeterministic": NotSearched.UNREPEATABLE,
    "did not pass": NotSearched.DID_NOT_PASS,
}


class UnmarkedOnRanks:
    """A plugin for the length of one test."""

    def __init__(self, item: pytest.Function) -> None:
        self._item = item
        self._census = Census("runs under the sanitizer" if is_sanitized(item) else None)
        self._has_passed = False
        self._cleanups = contextlib.ExitStack()

    @contextlib.contextmanager
    def registered(self) -> Iterator[None]:
        """Goes around the test's phases."""
        plugins = self._item.config.pluginmanager
        with self._cleanups:
            plugins.register(self)
            self._cleanups.callback(plugins.unregister, self)
            self._cleanups.enter_context(self._census.watch())
            yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call":
            self._has_passed = report.passed and not hasattr(report, "wasxfail")
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        if self._has_passed:
            pytest_private.add_last_finalizer(self._item, self._search)
        else:
            self._search()  # The other ranks wait to hear that there will be none.

    def _search(self) -> None:
        item = self._item
        self._cleanups.close()
        _, result = take_part(item, RaceSettings(), self._census.step(self._has_passed))
        if not self._has_passed and item.config.stash[WORLD].rank == 0:
            count_not_searched(item, NotSearched.DID_NOT_PASS)
        if result.not_searched is not None:
            rule, detail = result.not_searched
            count_not_searched(item, _REASONS[rule], detail)
        if result.figures is not None:
            summarize(item, SearchOutcome(**result.figures), unmarked=True)
        if result.finding is not None:
            checks_for(item).across_ranks(TOPIC, result.finding)
