"""`mpiexec -n 4 pytest`: the processes that the user launched become the one pool.

After collection rank 0 forks. The copy never touches MPI again and is the controller, with
the terminal and the JUnit file, so the report gets out even when every rank is stuck.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Generator
from typing import IO

import pytest

from pytest_hpcinvariants.mpi.launch.placement import placement
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.mpi import compat, marker
from pytest_hpcinvariants.plugins.mpi.test_ids import COLLECTED


class InPlace:
    """Stays out of a run that turns out to have no marked test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._held_output = io.StringIO()
        self._terminal: IO[str] | None = None
        self._collection_errors: list[pytest.CollectReport] = []
        self._is_used = False
        place = placement(os.environ)
        self._is_debugging = config.getoption("usepdb", False) or config.getoption("trace", False)
        self._is_quiet = place is not None and place.rank > 0 and not self._is_debugging

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        if self._is_quiet:
            self._terminal = pytest_private.redirect_terminal(self._config, self._held_output)
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            result = yield
            self._is_used = any(
                marker.is_marked(item) or compat.expects_ranks(item)
                for item in self._config.stash.get(COLLECTED, [])
            )
        finally:
            if not self._is_used:
                self._release_output()
        if self._is_used and not self._config.getoption("collectonly"):
            from pytest_hpcinvariants.plugins.mpi.in_place import adoption

            if self._is_debugging:
                adoption.run_unmerged(session)
            else:
                adoption.adopt(session, self._collection_errors)
        return result

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._collection_errors and not self._is_used and "mpi4py.MPI" in sys.modules:
            # Ranks that did collect marked tests would wait for this one for ever.
            from mpi4py.run import set_abort_status

            set_abort_status(int(pytest.ExitCode.INTERRUPTED))

    def _release_output(self) -> None:
        if self._terminal is not None:
            self._terminal.write(self._held_output.getvalue())
            pytest_private.redirect_terminal(self._config, self._terminal)
