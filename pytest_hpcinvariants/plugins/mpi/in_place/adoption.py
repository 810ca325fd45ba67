"""Turns ranks that the user launched into a pool with a controller. See `in_place`."""

from __future__ import annotations

import io
import os
import socket
import sys
import time
import warnings
from pathlib import Path

import pytest
from mpi4py import MPI
from mpi4py.run import set_abort_status

from pytest_hpcinvariants.mpi.launch.job import Job
from pytest_hpcinvariants.mpi.launch.placement import Placement, placement
from pytest_hpcinvariants.mpi.listener import Listener
from pytest_hpcinvariants.mpi.supervisor import parent as keeper
from pytest_hpcinvariants.mpi.supervisor.child import Bystander
from pytest_hpcinvariants.mpi.supervisor.crash_reporter import LastWords
from pytest_hpcinvariants.mpi.supervisor.rank_files import Traces
from pytest_hpcinvariants.mpi.world import wait_for
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.mpi import compat, settings
from pytest_hpcinvariants.plugins.mpi.controller.live_output import wants_live_output
from pytest_hpcinvariants.plugins.mpi.controller.plugin import Controller
from pytest_hpcinvariants.plugins.mpi.controller.rank_setup import make_pool_folder, run_seed
from pytest_hpcinvariants.plugins.mpi.fixtures import SHARED_FOLDER
from pytest_hpcinvariants.plugins.mpi.in_place.pools import WAIT_SECONDS, AdoptedPool, misfit
from pytest_hpcinvariants.plugins.mpi.in_place.without_mpi import leave_mpi
from pytest_hpcinvariants.plugins.mpi.rank.runner import Post, Rank, import_error
from pytest_hpcinvariants.plugins.options import misuse
from pytest_hpcinvariants.plugins.ranks import WORLD, World
from pytest_hpcinvariants.units import format_duration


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
        vendor, version = MPI.get_vendor()
        library = f"{vendor} {'.'.join(map(str, version))}"
        if _fork() == 0:
            leave_mpi(config)
            pool = AdoptedPool(session, Job(len(hosts), listener, None), library)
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
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(write_through=True)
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
            reason = misfit(item, item.config.stash[WORLD].size)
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
    seconds = min(max(settings.read(config).timeout or WAIT_SECONDS, 10), WAIT_SECONDS)
    deadline = time.monotonic() + seconds
    if not wait_for(MPI.COMM_WORLD.Ibarrier(), lambda: time.monotonic() > deadline):
        set_abort_status(int(pytest.ExitCode.USAGE_ERROR))  # MPI_Finalize would wait for them too
        raise pytest.UsageError(
            f"rank {MPI.COMM_WORLD.rank} collected tests for MPI ranks, but after "
            f"{format_duration(seconds)} some other rank had not. All must collect the same tests."
        )
    return MPI.COMM_WORLD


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
