"""Turns ranks that the user launched into a pool with a controller. See `in_place`."""

from __future__ import annotations

import os
import socket
import sys
import time
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest
from mpi4py import MPI
from mpi4py.run import set_abort_status

from pytest_hpcinvariants.mpi import keeper
from pytest_hpcinvariants.mpi.bystander import Bystander
from pytest_hpcinvariants.mpi.job import Job
from pytest_hpcinvariants.mpi.last_words import LastWords
from pytest_hpcinvariants.mpi.launcher import LaunchError
from pytest_hpcinvariants.mpi.listener import Listener
from pytest_hpcinvariants.mpi.placement import Placement, placement
from pytest_hpcinvariants.mpi.pool import Attempt, NotEnoughResources, Pool
from pytest_hpcinvariants.mpi.traces import Traces
from pytest_hpcinvariants.mpi.world import wait_for
from pytest_hpcinvariants.plugins.checks import WORLD, World
from pytest_hpcinvariants.plugins.mpi import compat, marker, pytest_private, settings
from pytest_hpcinvariants.plugins.mpi.briefing import make_pool_folder, run_seed
from pytest_hpcinvariants.plugins.mpi.controller import Controller
from pytest_hpcinvariants.plugins.mpi.fixtures import SHARED_FOLDER
from pytest_hpcinvariants.plugins.mpi.forked_controller import leave_mpi
from pytest_hpcinvariants.plugins.mpi.live_output import LiveOutput, wants_live_output
from pytest_hpcinvariants.plugins.mpi.pools import Problem
from pytest_hpcinvariants.plugins.mpi.rank import Post, Rank, import_error
from pytest_hpcinvariants.plugins.options import misuse
from pytest_hpcinvariants.units import format_duration, plural

_WAIT_SECONDS = 120.0


def adopt(session: pytest.Session, collection_errors: list[pytest.CollectReport]) -> None:
    config = session.config
    comm = _verified_world(config)
    hosts = comm.allgather(socket.gethostname())
    listener = Listener(comm.size, tcp=len(set(hosts)) > 1) if comm.rank == 0 else None
    addresses, secret, folder, seed = comm.bcast(
        listener
        and (listener.addresses, listener.secret, make_pool_folder(config, 0), run_seed(config))
    )
    if listener is not None:
        job_size, library = (
            comm.size,
            "{} {}.{}.{}".format(MPI.get_vendor()[0], *MPI.get_vendor()[1]),
        )
        if _fork() == 0:
            leave_mpi(config)
            pool = AdoptedPool(session, Job(job_size, listener, None), library)
            config.pluginmanager.register(pool)
            config.pluginmanager.register(Controller(session, pool))
            return
        listener.disown()

    pytest_private.move_temporary_folder(config, folder / f"rank{comm.rank}")
    control, channel = keeper.join(addresses, secret, Placement(comm.rank, comm.size, None))
    traces, live = Traces.create(), wants_live_output(config)
    rank_pid = os.getpid()
    keeper_pid = _fork()
    if keeper_pid == 0:
        channel.socket.close()
        Bystander(control, rank_pid, traces, live).keep()
    control.socket.close()
    if live:
        for stream, file in ((sys.stdout, traces.stdout), (sys.stderr, traces.stderr)):
            stream.flush()
            os.dup2(file, stream.fileno())
            getattr(stream, "reconfigure", dict)(write_through=True)
    for report in collection_errors:
        channel.send(import_error(report))
    last_words = LastWords(traces.stack, linger=True)
    post = Post(channel, traces, last_words, World(comm.rank, comm.size), folder, seed, live)
    config.pluginmanager.register(AdoptedRank(config, post, keeper_pid))


class AdoptedRank:
    def __init__(self, config: pytest.Config, post: Post, keeper_pid: int) -> None:
        self._post = post
        self._keeper_pid = keeper_pid
        self._exit_code = 1
        config.option.maxfail = 0
        pytest_private.unregister_result_writers(config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        Rank(session, self._post).serve()
        _hand_over_coverage(session.config)
        self._post.channel.send({"event": "stopped"})
        self._exit_code = self._post.channel.receive()["code"]
        session.testsfailed = int(self._exit_code == pytest.ExitCode.TESTS_FAILED)
        Bystander.dismiss(self._keeper_pid)
        self._post.last_words.stand_down()
        self._post.channel.socket.close()
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        session.exitstatus = self._exit_code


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
        if reason := _misfit(item, self._pool.job.size):
            raise NotEnoughResources(reason)
        return self._pool

    def upcoming(self, item: pytest.Item) -> Iterator[pytest.Item]:
        for position in range(self._positions[item] + 1, len(self._positions)):
            other = self._session.items[position]
            try:
                if not _misfit(other, self._pool.job.size):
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
            self._pool.await_start(_WAIT_SECONDS)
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
            deadline = time.monotonic() + _WAIT_SECONDS
            while any(member.channel for member in job.members) and time.monotonic() < deadline:
                job.events(deadline)
        job.kill()
        os._exit(0)  # this copy of rank 0 must not finalize MPI

    def _stop_ranks(self) -> bool:
        job = self._pool.job
        job.tell_ranks({"event": "stop"})
        deadline, running = time.monotonic() + _WAIT_SECONDS, job.size
        while running and time.monotonic() < deadline and not any(m.end for m in job.members):
            running -= sum(message["event"] == "stopped" for _, message in job.events(deadline))
        return not running


def run_unmerged(session: pytest.Session) -> None:
    """Under --pdb each rank stays an ordinary pytest, with its own terminal and report."""
    comm = _verified_world(session.config)
    session.config.stash[WORLD] = World(comm.rank, comm.size)
    folder = comm.bcast(make_pool_folder(session.config, 0) if comm.rank == 0 else None)
    pytest_private.move_temporary_folder(session.config, folder / f"rank{comm.rank}")
    session.config.pluginmanager.register(_Unmerged(folder))


class _Unmerged:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            reason = _misfit(item, item.config.stash[WORLD].size)
        except ValueError as error:
            misuse(item, str(error))
        if reason:
            pytest.skip(reason)
        compat.apply_on_rank(item)
        item.config.stash[SHARED_FOLDER] = self._folder / f"test{item.session.items.index(item)}"


def _verified_world(config: pytest.Config) -> MPI.Intracomm:
    if not MPI.Is_initialized():
        MPI.Init_thread()
    place = placement(os.environ)
    if place is not None and place.size not in (None, MPI.COMM_WORLD.size):
        raise pytest.UsageError(
            f"the launcher started {place.size} processes, but MPI's world has "
            f"{MPI.COMM_WORLD.size}. Use the launcher of the MPI library that mpi4py loads. "
            "srun needs --mpi=pmi2 for MPICH, and --mpi=pmix for Open MPI."
        )
    seconds = min(max(settings.read(config).timeout or _WAIT_SECONDS, 10), _WAIT_SECONDS)
    deadline = time.monotonic() + seconds
    if not wait_for(MPI.COMM_WORLD.Ibarrier(), lambda: time.monotonic() > deadline):
        set_abort_status(int(pytest.ExitCode.USAGE_ERROR))  # MPI_Finalize would wait for them too
        raise pytest.UsageError(
            f"rank {MPI.COMM_WORLD.rank} collected tests for MPI ranks, but after "
            f"{format_duration(seconds)} some other rank had not. All must collect the same tests."
        )
    return MPI.COMM_WORLD


def _misfit(item: pytest.Item, size: int) -> str | None:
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


def _hand_over_coverage(config: pytest.Config) -> None:
    """Leave this rank's data for the controller's pytest-cov to combine and report."""
    plugin = config.pluginmanager.get_plugin("_cov")
    if plugin is not None and plugin.cov_controller is not None:
        plugin.cov_controller.cov.stop()
        plugin.cov_controller.cov.save()
        plugin.cov_controller = None
        plugin.options.cov_report = plugin.options.cov_fail_under = None


def _fork() -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        # MPI has threads, but the copy calls nothing that they could have locked.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()
