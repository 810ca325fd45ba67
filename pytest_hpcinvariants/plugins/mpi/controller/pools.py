"""Decides when pools start and end."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
import sys
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Protocol

import pytest

from pytest_hpcinvariants import mpi
from pytest_hpcinvariants.mpi.launch.vendors import LaunchError
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.mpi import marker, settings
from pytest_hpcinvariants.plugins.mpi.controller.attempt import Attempt
from pytest_hpcinvariants.plugins.mpi.controller.launching import site_of
from pytest_hpcinvariants.plugins.mpi.controller.live_output import LiveOutput
from pytest_hpcinvariants.plugins.mpi.controller.pool import NotEnoughResources, Pool
from pytest_hpcinvariants.plugins.mpi.controller.rank_setup import make_briefing, make_pool_folder
from pytest_hpcinvariants.wording import plural

MAX_POOLS = 6
_MIN_START_SECONDS = 120.0
_EXIT_SECONDS = (5.0, 60.0)
_MAX_TESTS_NAMED = 10


@dataclasses.dataclass(frozen=True)
class Problem:
    """An error that belongs to no test of the run."""

    name: str
    message: str


class Pools(Protocol):
    """Where the controller gets its ranks."""

    problems: list[Problem]

    def describe(self) -> str: ...

    def takes(self, item: pytest.Item) -> bool: ...

    def acquire(self, item: pytest.Item) -> Pool:
        """Raises `LaunchError` or `NotEnoughResources`."""

    def upcoming(self, item: pytest.Item) -> Iterator[pytest.Item]:
        """The later tests of the same pool."""

    def release(self, item: pytest.Item, attempt: Attempt, is_last: bool) -> str | None:
        """Return what went wrong at the exit of ranks that ran only this test."""

    def close(self, orderly: bool) -> None: ...


class LaunchedPools:
    def __init__(self, session: pytest.Session) -> None:
        self.problems: list[Problem] = []
        self._session = session
        self._config = session.config
        self._site = site_of(session.config)
        self._output = LiveOutput(session.config)
        self._pools: dict[Hashable, Pool] = {}
        self._failed_starts: dict[Hashable, Exception] = {}
        self._serials = itertools.count()
        self._exit_seconds: dict[Hashable, float] = {}
        self._positions: dict[pytest.Item, int] = {}
        self._positions_by_kind: dict[Hashable, list[int]] = collections.defaultdict(list)
        if self._site.counts_slots:
            self._site.free_slots = lambda: self.close(orderly=True)

    def describe(self) -> str:
        return self._site.describe()

    def takes(self, item: pytest.Item) -> bool:
        return marker.is_marked(item)

    def acquire(self, item: pytest.Item) -> Pool:
        spec, kind = marker.spec_of(item), self._kind(item)
        self._site.check_budgets(spec)
        recipe = self._recipe(spec)
        if recipe in self._failed_starts:  # the same launch would fail again, and may be slow
            raise self._failed_starts[recipe]
        if kind in self._pools and (death := self._pools[kind].died_while_idle()):
            self._blame(self._pools[kind], "died between tests", death)
            self._pools.pop(kind).job.kill()
        if kind not in self._pools:
            self._make_room(item)
            try:
                self._start(kind, spec)
            except (LaunchError, NotEnoughResources) as error:
                self._failed_starts[recipe] = error
                raise
            checks_for(item).count("pools started")
        least, most = _EXIT_SECONDS
        self._exit_seconds[kind] = min(max(spec.timeout or most, least), most)
        return self._pools[kind]

    def upcoming(self, item: pytest.Item) -> Iterator[pytest.Item]:
        later = self._later_positions(self._kind(item), item)
        return (self._session.items[position] for position in later)

    def release(self, item: pytest.Item, attempt: Attempt, is_last: bool) -> str | None:
        kind = self._kind(item)
        if attempt.stop is not None:
            self._pools.pop(kind).job.kill()
        elif attempt.left_traffic() or (attempt.has("failed") and not attempt.left_pool_clean()):
            # Fixtures get a chance to clean up. Trouble now would only repeat the failure.
            self._pools.pop(kind).close(_EXIT_SECONDS[0], may_hang=True)
        elif attempt.has("xfailed") and not attempt.left_pool_clean():
            self._close(kind, may_hang=True)
        elif marker.spec_of(item).isolate:
            return self._pools.pop(kind).close(self._exit_seconds.pop(kind))
        elif is_last or not attempt.left_pool_clean():
            self._close(kind)
        return None

    def close(self, orderly: bool) -> None:
        for kind in list(self._pools):
            if orderly:
                self._close(kind)
            else:
                self._pools.pop(kind).job.kill()

    def _start(self, kind: Hashable, spec: marker.Spec) -> None:
        folder = make_pool_folder(self._config, next(self._serials))
        script = Path(mpi.__file__).with_name("rank_main.py")
        order = {
            "argv": [sys.executable, *pytest_private.interpreter_flags(), "-u", str(script)],
            "is_pytest": True,
            "live": self._output.is_wanted,
            "briefing": make_briefing(self._config, folder, spec),
        }
        environ = {**self._site.environ, "PYTEST_HPC_POOL": folder.name}
        if not environ.get("PYTHONHASHSEED", "").isdecimal():
            environ["PYTHONHASHSEED"] = "0"  # sets then have one order on all ranks
        job = self._site.launch(spec, order, environ, self._config.invocation_params.dir)
        self._pools[kind] = Pool(job, self._output.write, self._output.is_wanted)
        try:
            run_timeout = settings.read(self._config).timeout
            self._pools[kind].await_start(max(run_timeout, _MIN_START_SECONDS))
        except BaseException:
            self._pools.pop(kind).job.kill()
            raise

    def _make_room(self, item: pytest.Item) -> None:
        def next_use(kind: Hashable) -> int:
            return next(self._later_positions(kind, item), len(self._session.items))

        while len(self._pools) >= (1 if self._site.counts_slots else MAX_POOLS):
            self._close(max(self._pools, key=next_use))

    def _close(self, kind: Hashable, may_hang: bool = False) -> None:
        pool, seconds = self._pools.pop(kind), self._exit_seconds.pop(kind)
        if trouble := pool.close(_EXIT_SECONDS[0] if may_hang else seconds, may_hang):
            self._blame(pool, "failed at exit", trouble)

    def _blame(self, pool: Pool, what: str, trouble: str) -> None:
        name = f"pool of {plural(pool.job.size, 'rank')}"
        tests = "".join(f"\n  {test}" for test in pool.tests[-_MAX_TESTS_NAMED:])
        which = f"the last {_MAX_TESTS_NAMED} were" if pool.tests[_MAX_TESTS_NAMED:] else "namely"
        message = (
            f"The {name} {what}: {trouble}\n\nIt had run {plural(len(pool.tests), 'test')}, "
            f"{which}:{tests}\n--hpc-isolate gives each test its own ranks, to find the cause."
        )
        self.problems.append(Problem(name, message))

    def _recipe(self, spec: marker.Spec) -> Hashable:
        return spec.size(self._config), frozenset(spec.env.items()), spec.gpus

    def _kind(self, item: pytest.Item) -> Hashable:
        """Equal for tests that can share a pool."""
        try:
            spec = marker.spec_of(item)
        except ValueError:
            return item
        return item if spec.isolate else self._recipe(spec)

    def _later_positions(self, kind: Hashable, item: pytest.Item) -> Iterator[int]:
        if not self._positions:
            for position, other in enumerate(self._session.items):
                self._positions[other] = position
                if marker.is_marked(other):
                    self._positions_by_kind[self._kind(other)].append(position)
        positions = self._positions_by_kind[kind]
        first = bisect.bisect_right(positions, self._positions.get(item, len(self._positions)))
        return (positions[index] for index in range(first, len(positions)))
