"""`--hpc-update-snapshots` in the pytest that the user started, which sees every test's report.

Tests only propose files, on ranks and xdist's workers too. This plugin fails a test whose proposal
disagrees with an earlier one, and writes what is agreed once the run has come to its end.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_hpcinvariants.buffers.stored.updates import Proposal, Update, install
from pytest_hpcinvariants.findings import Finding, is_ignored
from pytest_hpcinvariants.plugins.buffers.file_names import CANDIDATES_FOLDER, module_of, shown
from pytest_hpcinvariants.plugins.buffers.keys import PROPOSALS
from pytest_hpcinvariants.plugins.buffers.whole_run import WholeRun
from pytest_hpcinvariants.plugins.payload import payload_of


class UpdateAtEnd(WholeRun):
    """Collects the run's proposals, and ends by writing files or by saying why it did not."""

    title = "golden files"

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._update = Update()
        self._failed_tests: set[str] = set()
        #: Proposals that fixtures made in a test's setup, and the tests that were skipped, by id.
        self._from_setup: dict[str, list[Any]] = {}
        self._skipped: set[str] = set()
        #: The folders of test modules, each with the descriptor that holds our lock on it.
        self._locks: dict[Path, int] = {}

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self.sees_every_report:
            self._share(module_of(self.config, nodeid).parent)

    # A wrapper, so that the terminal, the JUnit file and the exit code see a dispute as a failure.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        if self.sees_every_report:
            self._take(report)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        try:
            self._write_agreed(session)
            return (yield)
        finally:  # Only now have the workers of an interrupted run stopped making candidates.
            for folder, lock in self._locks.items():
                _remove_candidates(folder, lock)

    def _take(self, report: pytest.TestReport) -> None:
        test = _without_rank_count(report.nodeid)
        if report.failed:
            self._failed_tests.add(test)
        payload = payload_of(report)
        disputes: dict[str, Finding] = {}
        for fields in self._trusted(report, payload.for_run.get(PROPOSALS, [])):
            proposal = Proposal(**fields)
            if Path(proposal.contents).parent.name == CANDIDATES_FOLDER:
                self._share(Path(proposal.contents).parent.parent)
            if dispute := self._update.add(proposal, test):
                disputes.setdefault(proposal.file, Finding("stored-mismatch", dispute))
        if disputes and report.passed and not is_ignored("stored-mismatch"):
            report.longrepr = "\n\n".join(map(str, disputes.values()))
            report.outcome = "skipped" if hasattr(report, "wasxfail") else "failed"
            payload.findings += disputes.values()
            payload.attach_to(report)

    def _trusted(self, report: pytest.TestReport, proposals: list[Any]) -> list[Any]:
        """None of a test that was skipped or failed as expected, not even those of its fixtures."""
        if report.when == "setup":
            self._skipped.discard(report.nodeid)
            if report.passed:
                self._from_setup[report.nodeid] = proposals
                return []
        if not (report.passed or report.failed):
            self._skipped.add(report.nodeid)
        earlier = self._from_setup.pop(report.nodeid, [])
        return [] if report.nodeid in self._skipped else [*earlier, *proposals]

    def _write_agreed(self, session: pytest.Session) -> None:
        written = []
        for proposal, is_agreed in self._update.changes(self._failed_tests.__contains__):
            file = shown(self.config, Path(proposal.file))
            if not self.came_to_its_end(session):
                self.lines.append(f"not written, since the run was cut short: {file}")
            elif not is_agreed:
                self.lines.append(f"not written, since its tests failed or disagree: {file}")
            else:
                try:
                    install(proposal)
                    written.append(f"  {file}")
                except OSError as error:
                    self.lines.append(f"not written: {file}: {error}")
                    session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if written:
            self.lines += [f"snapshot files written: {len(written):,}", *written]

    def _share(self, folder: Path) -> None:
        """Tell other runs in this tree that the candidates here may be ours."""
        if folder not in self._locks:
            with contextlib.suppress(OSError):
                self._locks[folder] = os.open(folder, os.O_RDONLY)
                fcntl.flock(self._locks[folder], fcntl.LOCK_SH)


def _remove_candidates(folder: Path, lock: int) -> None:
    """The last run to end removes them all, and so also those of a run that was killed."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if isinstance(error, BlockingIOError):  # Any other means that there are no locks here.
            os.close(lock)
            return
    shutil.rmtree(folder / CANDIDATES_FOLDER, ignore_errors=True)
    os.close(lock)


def _without_rank_count(nodeid: str) -> str:
    """The same for `test[a-n=1]` and `test[a-n=4]`, which share their files."""
    without_xdist_group = re.sub(r"(?<=\])@[^\]]*$", "", nodeid)
    return re.sub(r"(?<=[\[-])(n|nprocs)=\d+(?=[\]-])", "n", without_xdist_group, count=1)
