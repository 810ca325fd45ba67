"""A rank's side: runs the tests that the controller sends, and tells it what happened."""

from __future__ import annotations

import dataclasses
import io
import os
import sys
import time
import traceback
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import IO, Any, NoReturn, cast

import pytest

from pytest_hpcinvariants.findings import InvariantError
from pytest_hpcinvariants.mpi.channel import Connection, Message
from pytest_hpcinvariants.mpi.diagnosis import shows_abort
from pytest_hpcinvariants.mpi.supervisor.crash_reporter import LastWords
from pytest_hpcinvariants.mpi.supervisor.rank_files import Traces, read_text, size_of
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.mpi import compat, marker, parameters
from pytest_hpcinvariants.plugins.mpi.controller.rank_setup import DEBUGGER_ADVICE, SIGNPOST
from pytest_hpcinvariants.plugins.mpi.fixtures import SHARED_FOLDER
from pytest_hpcinvariants.plugins.mpi.rank.reports import Reporter
from pytest_hpcinvariants.plugins.mpi.rank_warnings import pack_warning
from pytest_hpcinvariants.plugins.mpi.test_ids import catalogue, key_of
from pytest_hpcinvariants.plugins.ranks import LEFT_COLLECTIVE, LEFT_TRAFFIC, WORLD, World

_ABORT_SECONDS = 10.0


@dataclasses.dataclass(frozen=True)
class Post:
    """Everything that ties this process to its controller."""

    channel: Connection
    traces: Traces
    last_words: LastWords
    #: What the launcher says, for as long as MPI has not been started.
    world: World
    folder: Path
    seed: int
    live: bool


class Rank:
    """Registered once collection is over, so that its hooks come before all others."""

    def __init__(self, session: pytest.Session, post: Post) -> None:
        self._session = session
        self._config = session.config
        self._post = post
        self._items = catalogue(session)
        self._reporter = Reporter(session.config, post.channel, post.traces, post.live)
        self._terminal = _Terminal(post.channel)
        self._warnings: list[list[str | int]] = []
        self._xfail: object = None
        self._in_body = False
        self._pid = os.getpid()
        self._tests_run = 0
        self._stderr_seen = 0

    def serve(self) -> None:
        """Run tests until the controller says stop."""
        self._post.channel.send({"event": "collected"})
        # Not before now: a conftest or a test module may have wanted to set `mpi4py.rc`.
        from pytest_hpcinvariants.mpi import world

        self._world = world.PrivateWorld()
        self._post.last_words.claim_signals()
        self._post.last_words.catch_abort(world.comm_type())
        self._config.pluginmanager.register(self)
        pytest_private.redirect_terminal(self._config, cast(IO[str], self._terminal))
        sys.breakpointhook = pytest.set_trace = _refuse_debugger
        rank, size = world.place() or dataclasses.astuple(self._post.world)
        self._config.stash[WORLD] = World(rank, size)
        # The wrong world must be reported, and its ranks may never meet in a collective.
        self._post.channel.send(self._ready(rank, size))
        promised = None
        while (order := self._post.channel.receive())["event"] != "stop":
            self._world.open()
            self._warnings, self._xfail = [], None
            self._config.stash[LEFT_TRAFFIC] = False
            self._reporter.begin()
            try:
                if order["event"] == "run":
                    promised = self._run(order, promised)
                elif self._config.stash.get(LEFT_COLLECTIVE, False):
                    raise RuntimeError("a collective was left half done")
                elif world.is_running() and not world.collectives_are_in_step():
                    raise RuntimeError("a collective got a stale answer")
            except (pytest.exit.Exception, KeyboardInterrupt) as request:
                reason = f"rank {rank}: {getattr(request, 'msg', 'KeyboardInterrupt')}"
                code = getattr(request, "returncode", None)
                self._post.channel.send({"event": "exit", "reason": reason, "code": code})
                continue
            except Exception:
                self._reporter.add_breakage(traceback.format_exc())
            self._await_pending_abort()
            self._post.traces.set_phase("finished")
            strays = self._world.sweep()
            if (place := world.place()) and place[1] != size:
                self._reporter.add_breakage(f"MPI started a world of {place[1]}, not {size}")
            traffic = bool(strays) or self._config.stash[LEFT_TRAFFIC]
            state = {"strays": strays, "traffic": traffic, "spent": world.is_over()}
            self._reporter.finish({**state, "warnings": self._warnings})
        self._post.traces.set_phase("exit")

    def _await_pending_abort(self) -> None:
        """Report no pass while the launcher is on its way to kill us. It may have been a
        child process that printed the line, so only wait."""
        stderr, start = self._post.traces.stderr, self._stderr_seen if self._post.live else 0
        self._stderr_seen = size_of(stderr)
        if self._stderr_seen > start and shows_abort(read_text(stderr, start)):
            time.sleep(_ABORT_SECONDS)

    def _ready(self, rank: int, size: int) -> Message:
        marked = {key_of(item): item for item in self._session.items if marker.is_marked(item)}
        prints = {key: parameters.fingerprint(item) for key, item in marked.items()}
        return {
            "event": "ready",
            "rank": rank,
            "size": size,
            "keys": list(self._items),
            "selected": {key: item.nodeid for key, item in marked.items()},
            "fingerprints": {key: value for key, value in prints.items() if value is not None},
            "sees_folder": (self._post.folder / SIGNPOST).exists(),
        }

    def _run(self, order: Message, promised: pytest.Item | None) -> pytest.Item | None:
        item, next_item = self._items[order["key"]], self._items.get(order["next"])
        self._tests_run += 1
        folder = self._post.folder / f"test{self._tests_run}"
        self._config.stash[SHARED_FOLDER] = folder if order["shared_folder"] else None
        self._post.traces.set_phase("setup")
        self._terminal.is_open = True
        try:
            if promised is not item:  # under xdist the controller can only guess what is next
                pytest_private.end_scopes(item, item)
            compat.apply_on_rank(item)
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
        finally:
            self._terminal.is_open = False
        return next_item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        pytest_private.run_unreported(item, nextitem)
        return True

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._announce_xfail(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self._in_body = True
        try:
            if "hypothesis" not in sys.modules:
                return (yield)
            from pytest_hpcinvariants.plugins.mpi.rank.lockstep import in_lockstep

            with in_lockstep(item, self._world.comm, self._post.seed):
                return (yield)
        finally:
            self._in_body = False

    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> None:
        self._announce_xfail(pyfuncitem)  # a fixture may have added the marker

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if os.getpid() != self._pid:  # a child that the test forked has come back here
            os._exit(call.excinfo is not None)
        report = yield
        self._announce_xfail(item)
        if self._in_body:
            self._reporter.expect_subtest(call)
        else:
            self._reporter.add(item, call, report)
            is_next_call = call.when == "setup" and report.passed
            self._post.traces.set_phase("call" if is_next_call else "teardown")
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        """Only subtests come this way."""
        self._reporter.add_subtest(report)
        self._terminal.is_open = False
        try:
            return (yield)
        finally:
            self._terminal.is_open = True

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self._warnings.append(pack_warning(warning_message))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        """pytest-timeout's alarm cannot interrupt MPI, so the controller keeps the time."""
        self._post.channel.send({"event": "limit", "seconds": settings.timeout})
        return True

    def _announce_xfail(self, item: pytest.Item) -> None:
        xfail = pytest_private.active_xfail(item)
        if xfail is None or xfail is self._xfail or self._config.getoption("runxfail"):
            return
        self._xfail = xfail
        raises = xfail.raises
        self._post.channel.send(
            {
                "event": "xfail",
                "reason": xfail.reason,
                "strict": xfail.strict,
                "crashes": raises is None,
                "findings": raises is None
                or (isinstance(raises, type | tuple) and issubclass(InvariantError, raises)),
            }
        )


def import_error(report: pytest.CollectReport) -> Message:
    return {"event": "import-error", "path": report.fspath, "text": report.longreprtext}


class _Terminal(io.TextIOBase):
    """Passes on what pytest writes during a test, such as live logs, and drops the rest."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self.is_open = False

    def write(self, text: str) -> int:
        if self.is_open and text:
            self._channel.send({"event": "output", "stream": "stdout", "text": text})
        return len(text)


def _refuse_debugger(*args: object, **kwargs: object) -> NoReturn:
    pytest.fail(DEBUGGER_ADVICE)
