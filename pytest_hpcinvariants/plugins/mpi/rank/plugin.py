"""Sets pytest up as a rank of a pool: quiet, and writing none of the run's files."""

from __future__ import annotations

import gc
import io
import json
import os
import socket
import traceback
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_hpcinvariants.mpi.channel import Connection
from pytest_hpcinvariants.mpi.launch.placement import placement
from pytest_hpcinvariants.mpi.supervisor.crash_reporter import LastWords
from pytest_hpcinvariants.mpi.supervisor.rank_files import Traces, size_of
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.mpi.controller.rank_setup import CONTROLLER_ONLY
from pytest_hpcinvariants.plugins.mpi.rank.runner import Post, Rank, import_error
from pytest_hpcinvariants.plugins.ranks import World


class PoolRank:
    def __init__(self, config: pytest.Config, descriptors: str) -> None:
        briefing_file, channel, *files = (int(number) for number in descriptors.split(","))
        self._briefing = json.loads(os.pread(briefing_file, size_of(briefing_file), 0))
        os.close(briefing_file)
        for descriptor in (channel, *files):
            os.set_inheritable(descriptor, False)
        traces = Traces(*files)
        place = placement(os.environ)
        options = config.known_args_namespace
        self._post = Post(
            channel=Connection(socket.socket(fileno=channel)),
            traces=traces,
            last_words=LastWords(traces.stack, linger=False),
            world=World(place.rank if place else 0, self._briefing["size"]),
            folder=Path(self._briefing["folder"]),
            seed=self._briefing["seed"],
            live=self._briefing["live"],
        )
        self._was_stopped = False
        # All that exists now is pytest's, for good. Scanning it would slow start and exit alike.
        gc.freeze()
        gc.enable()
        # Our output already goes to files, and those survive a crash.
        options.capture = "no"
        if getattr(options, "cov_source", None) and not options.no_cov:
            from pytest_hpcinvariants.plugins.mpi.rank.measuring import RankCoverage

            config.pluginmanager.register(RankCoverage(options))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        options = vars(config.option)
        overrides = {**CONTROLLER_ONLY, **self._briefing["options"], "capture": "no"}
        options.update((name, value) for name, value in overrides.items() if name in options)
        own_name = f"rank{self._post.world.rank}" if placement(os.environ) else f"pid{os.getpid()}"
        self._post.folder.mkdir(parents=True, exist_ok=True)
        options["basetemp"] = str(self._post.folder / own_name)
        if "log_file" in options and (log := options["log_file"] or config.getini("log_file")):
            options["log_file"] = f"{log}.{self._post.folder.name}.{own_name}"
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
        pytest_private.redirect_terminal(session.config, io.StringIO())
        pytest_private.unregister_result_writers(session.config)
        self._post.last_words.claim_signals()
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._post.channel.send(import_error(report))

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """The terminal is silenced, and this is the last output that the report will show."""
        traceback.print_exception(excinfo.value)

    pytest_keyboard_interrupt = pytest_internalerror

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        Rank(session, self._post).serve()
        self._was_stopped = True
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        session.exitstatus = 0 if self._was_stopped else session.exitstatus or 1

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        self._post.last_words.claim_signals()
