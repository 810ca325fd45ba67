"""Runs each marked test on a pool, and reports it as one ordinary result."""

from __future__ import annotations

import weakref
from collections.abc import Generator
from typing import NamedTuple

import pytest

from pytest_hpcinvariants.mpi.launch.vendors import LaunchError, NoMpiError
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.mpi import compat, marker
from pytest_hpcinvariants.plugins.mpi.controller.merging import Verdict, new_report
from pytest_hpcinvariants.plugins.mpi.controller.pool import NotEnoughResources, Pool
from pytest_hpcinvariants.plugins.mpi.controller.pools import Pools, Problem
from pytest_hpcinvariants.plugins.mpi.controller.rendering import Explanation
from pytest_hpcinvariants.plugins.mpi.parameters import shuffled_keys
from pytest_hpcinvariants.plugins.mpi.rank_warnings import replay_warnings
from pytest_hpcinvariants.plugins.mpi.test_ids import DESELECTED, key_of
from pytest_hpcinvariants.wording import format_ranks

_MAX_NAMED = 10
_WORLD_SIZE_REMEDY = (
    "Pytest's own process is no rank: there, code that reads the world's size or rank at import "
    "sees a world of 1. Give the test fixed parameters, with ids that are the same in every "
    "process, and read comm.size inside it."
)


class _Running(NamedTuple):
    item: pytest.Item
    pool: Pool
    #: The same pool's next test.
    successor: pytest.Item | None


class Controller:
    def __init__(self, session: pytest.Session, pools: Pools) -> None:
        self._session = session
        self._pools = pools
        self._keys_by_pool: weakref.WeakKeyDictionary[Pool, set[str]] = weakref.WeakKeyDictionary()
        self._head_start: _Running | None = None
        self._accounted_for: set[str] | None = None

    def pytest_report_collectionfinish(self) -> list[str]:
        is_quiet = self._session.config.getoption("verbose", 0) < 0
        if is_quiet or self._session.config.getoption("no_header", False):
            return []
        return [f"hpcinvariants: {self._pools.describe()}"]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        # Innermost, so that the ranks have saved their data before pytest-cov combines it.
        try:
            try:
                result = yield
            except session.Failed:
                self._finish()
                raise
            self._finish()
            return result
        finally:
            self._pools.close(orderly=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if not self._pools.takes(item):
            return None
        hooks = item.ihook
        hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        *reports, teardown = self._run(item, nextitem)
        for report in reports:
            hooks.pytest_runtest_logreport(report=report)
        # Serial tests before this one may have left fixtures open here.
        last = self._session.shouldfail or self._session.shouldstop
        ending = pytest.CallInfo.from_call(
            lambda: pytest_private.end_scopes(item, None if last else nextitem),
            "teardown",
            reraise=(KeyboardInterrupt, pytest.exit.Exception),
        )
        if ending.excinfo is not None and not teardown.failed:
            teardown = pytest.TestReport.from_item_and_call(item, ending)
        hooks.pytest_runtest_logreport(report=teardown)
        hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """The ranks hand pytest-timeout's limit to us. Its alarm would only break the wait."""
        return self._pools.takes(item) or None

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        running = self._take_head_start(item)
        if running is None:
            try:
                running = self._begin(item, self._pool_for(item))
            except NotEnoughResources as shortage:
                return _not_run(item, skip=str(shortage))
            except (LaunchError, ValueError) as error:
                # With no MPI at all, `skipif(not HAVE_MPI)` has no rank to be evaluated on.
                if isinstance(error, NoMpiError) and (reason := _local_skip_reason(item)):
                    return _not_run(item, skip=reason)
                return _not_run(item, error=str(error))

        attempt = running.pool.wait(marker.spec_of(item).timeout)
        exit_trouble = self._pools.release(item, attempt, is_last=running.successor is None)
        if attempt.exit_request is not None:
            pytest.exit(attempt.exit_request["reason"], attempt.exit_request["code"])
        # The ranks need not idle while we report a pass.
        is_next = nextitem is not None and nextitem is running.successor
        if nextitem and is_next and attempt.is_plain_pass() and not compat.rival(nextitem):
            self._head_start = self._begin(nextitem, running.pool)
        replay_warnings(item, attempt)
        return Verdict(item, attempt, exit_trouble).reports()

    def _take_head_start(self, item: pytest.Item | None) -> _Running | None:
        running, self._head_start = self._head_start, None
        if running is None or running.item is item:
            return running
        # A plugin has stopped or reordered the run, so this result is not wanted.
        attempt = running.pool.wait(marker.spec_of(running.item).timeout)
        self._pools.release(running.item, attempt, is_last=True)
        return None

    def _pool_for(self, item: pytest.Item) -> Pool:
        marker.spec_of(item)
        if complaint := compat.rival(item):
            raise LaunchError(complaint)
        pool = self._pools.acquire(item)
        if key_of(item) not in self._keys_of(pool):
            raise LaunchError(_explain_missing(item, pool))
        return pool

    def _begin(self, item: pytest.Item, pool: Pool) -> _Running:
        known = self._keys_of(pool)
        # Under --keep-duplicates a test comes twice, and must not keep its own fixtures.
        later = (i for i in self._pools.upcoming(item) if key_of(i) != key_of(item))
        successor = next((i for i in later if key_of(i) in known), None)
        pool.begin(item.nodeid, {"key": key_of(item), "next": successor and key_of(successor)})
        return _Running(item, pool, successor)

    def _keys_of(self, pool: Pool) -> set[str]:
        """The tests that every rank has. The first call also looks for those that we lack."""
        if pool not in self._keys_by_pool:
            first, *others = pool.collected.values()
            common = set(first["keys"]).intersection(*(other["keys"] for other in others))
            prints = (ready["fingerprints"] for ready in pool.collected.values())
            self._keys_by_pool[pool] = common - shuffled_keys(prints)
            self._look_for_extra_tests(pool)
        return self._keys_by_pool[pool]

    def _look_for_extra_tests(self, pool: Pool) -> None:
        if self._session.config.getoption("lf", False):
            return  # it prunes our collection, and not theirs
        if self._accounted_for is None:
            self._accounted_for = {
                key_of(item)
                for item in [*self._session.items, *self._session.config.stash.get(DESELECTED, [])]
            }
        extra = {
            key: nodeid
            for ready in pool.collected.values()
            for key, nodeid in ready["selected"].items()
            if key not in self._accounted_for
        }
        if extra:
            self._accounted_for.update(extra)
            names = list(extra.values())
            listed = "".join(f"\n  {name}" for name in names[:_MAX_NAMED])
            if names[_MAX_NAMED:]:
                listed += f"\n  and {len(names) - _MAX_NAMED:,} more"
            message = f"Only the ranks collected these tests, so they were not run:{listed}"
            self._pools.problems.append(Problem(names[0], f"{message}\n{_WORLD_SIZE_REMEDY}"))

    def _finish(self) -> None:
        self._take_head_start(None)
        self._pools.close(orderly=True)
        self._session.testscollected += len({problem.name for problem in self._pools.problems})
        for problem in self._pools.problems:
            self._report_problem(problem)

    def _report_problem(self, problem: Problem) -> None:
        hooks = self._session.config.hook
        if hasattr(self._session.config, "workerinput"):
            # xdist passes on test reports only for the tests that it scheduled.
            report = pytest.CollectReport(problem.name, "failed", problem.message, [])
            hooks.pytest_collectreport(report=report)
            return
        location = (problem.name.partition("::")[0], None, problem.name)
        hooks.pytest_runtest_logstart(nodeid=problem.name, location=location)
        hooks.pytest_runtest_logreport(
            report=pytest.TestReport(
                problem.name, location, {}, "failed", problem.message, "teardown"
            )
        )
        hooks.pytest_runtest_logfinish(nodeid=problem.name, location=location)


def _not_run(item: pytest.Item, error: str = "", skip: str = "") -> list[pytest.TestReport]:
    if error:
        explanation = Explanation(item)
        explanation.add_text(f"{item.nodeid}: {error}")
        setup = new_report(item, "setup", "failed", explanation.longrepr())
    else:
        place = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {skip}")
        setup = new_report(item, "setup", "skipped", place)
    checks_for(item).move_to(setup)
    return [setup, new_report(item, "teardown", "passed", None)]


def _local_skip_reason(item: pytest.Item) -> str | None:
    try:
        return pytest_private.skip_reason(item)
    except (Exception, pytest.fail.Exception):
        return None


def _explain_missing(item: pytest.Item, pool: Pool) -> str:
    key = key_of(item)
    ranks = [rank for rank, ready in pool.collected.items() if key not in ready["keys"]]
    if not ranks:
        return (
            "the ranks have this test's parameters in different orders, so they would run "
            "different cases. If the parameters come from a set, use a list."
        )
    for rank in ranks:
        for error in pool.import_errors.get(rank, []):
            if item.path.is_relative_to(item.config.rootpath / error["path"]):
                return (
                    f"{format_ranks(ranks)} could not collect this test, though pytest's own "
                    f"process could. Make the module importable on every rank.\n{error['text']}"
                )
    return f"{format_ranks(ranks)} did not collect this test. {_WORLD_SIZE_REMEDY}"
