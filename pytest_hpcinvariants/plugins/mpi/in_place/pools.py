"""The ranks that the user launched, as the controller sees them. See `in_place`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Generator, Iterator

import pytest

from pytest_hpcinvariants.mpi.launch.job import Job
from pytest_hpcinvariants.mpi.launch.vendors import LaunchError
from pytest_hpcinvariants.plugins.mpi import marker, settings
from pytest_hpcinvariants.plugins.mpi.controller.attempt import Attempt
from pytest_hpcinvariants.plugins.mpi.controller.live_output import LiveOutput
from pytest_hpcinvariants.plugins.mpi.controller.pool import NotEnoughResources, Pool
from pytest_hpcinvariants.plugins.mpi.controller.pools import Problem
from pytest_hpcinvariants.wording import plural

WAIT_SECONDS = 120.0


class AdoptedPool:
    """The controller's `Pools`. This pool cannot be replaced, so a stuck rank ends the run."""

    def __init__(self, session: pytest.Session, job: Job, library: str) -> None:
        self.problems: list[Problem] = []
        self._session = session
        self._library = library
        output = LiveOutput(session.config)
        self._pool = Pool(job, output.write, output.is_wanted)
        self._positions = {item: position for position, item in enumerate(session.items)}
        self._is_stuck = self._is_stopped = False

    def describe(self) -> str:
        return f"{self._library}, in place on {plural(self._pool.job.size, 'rank')}"

    def takes(self, item: pytest.Item) -> bool:
        return True  # as under a bare mpiexec, unmarked tests run on every rank too

    def acquire(self, item: pytest.Item) -> Pool:
        if reason := misfit(item, self._pool.job.size):
            raise NotEnoughResources(reason)
        return self._pool

    def upcoming(self, item: pytest.Item) -> Iterator[pytest.Item]:
        for position in range(self._positions[item] + 1, len(self._positions)):
            other = self._session.items[position]
            try:
                if not misfit(other, self._pool.job.size):
                    yield other
            except ValueError:
                continue

    def release(self, item: pytest.Item, attempt: Attempt, is_last: bool) -> None:
        if attempt.stop is not None:
            state = "stuck or dead"
        elif not attempt.left_pool_clean() and not self._pool.is_in_step():
            state = "out of step in their collectives"
        else:
            return
        self._is_stuck = True
        if attempt.stop != "exit":
            self._session.shouldfail = (
                f"{item.nodeid} left the ranks {state}. Those that you launched cannot be "
                "replaced; plain `pytest` would go on"
            )

    def close(self, orderly: bool) -> None:
        if orderly and not self._is_stuck:
            self._is_stopped = self._stop_ranks()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        reporter = self._session.config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None and reporter.showheader:
            reporter.write_line(f"hpcinvariants: {self.describe()}")
        try:
            self._pool.await_start(WAIT_SECONDS)
        except LaunchError as error:
            pytest.exit(str(error), pytest.ExitCode.INTERNAL_ERROR)
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        job = self._pool.job
        if self._is_stopped:
            job.tell_ranks({"event": "exit-code", "code": int(self._session.exitstatus)})
            deadline = time.monotonic() + WAIT_SECONDS
            while any(member.channel for member in job.members) and time.monotonic() < deadline:
                job.events(deadline)
        job.kill()
        os._exit(0)  # this copy of rank 0 must not finalize MPI

    def _stop_ranks(self) -> bool:
        job = self._pool.job
        job.tell_ranks({"event": "stop"})
        deadline, running = time.monotonic() + WAIT_SECONDS, job.size
        while running and time.monotonic() < deadline and not any(m.end for m in job.members):
            running -= sum(message["event"] == "stopped" for _, message in job.events(deadline))
        return not running


def misfit(item: pytest.Item, size: int) -> str | None:
    if not marker.is_marked(item):
        return None
    spec = marker.spec_of(item)
    if spec.n not in (None, size) or spec.min_size > size:
        wanted = plural(spec.n, "rank") if spec.n else f"{spec.min_size} ranks or more"
        return f"needs {wanted}, and pytest was launched on {size}"
    if size > settings.read(item.config).max_ranks:
        return f"needs {size} ranks, and --hpc-max-ranks is {settings.read(item.config).max_ranks}"
    if spec.isolate or spec.gpus or any(os.environ.get(k) != v for k, v in spec.env.items()):
        return "needs ranks of its own (isolate, env or gpus): run it from plain pytest"
    return None
