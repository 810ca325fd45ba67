"""Turns the workloads of an MLPerf Storage archive into tests, for `--hpc-mlperf`.

They are added to the session beside the user's own tests, so `-k`, xdist and JUnit work on them.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_hpcinvariants.findings import InvariantError
from pytest_hpcinvariants.phases.mlperf import Workload, check_workload, find_workloads
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.options import get_option


def collect_archive(config: pytest.Config) -> None:
    """The option replaces the default test paths, and its ini twin adds to them."""
    by_option = config.getoption("hpc_mlperf") is not None
    default_paths = config.args_source != pytest.Config.ArgsSource.ARGS
    if not (by_option or default_paths):
        return
    base = (
        config.inipath.parent if config.inipath and not by_option else config.invocation_params.dir
    )

    def find(folder: str) -> list[Workload]:
        if not folder:  # an unset shell variable must not mean "here"
            raise ValueError("give a folder")
        return find_workloads(base / Path(folder).expanduser())

    workloads: list[Workload] = get_option(config, "--hpc-mlperf", find, [])
    if by_option and default_paths:
        # An archive holds the benchmark's own source, tests included.
        config.args = []
    config.pluginmanager.register(_AddToSession(workloads), "hpcinvariants-mlperf")


class _AddToSession:
    def __init__(self, workloads: list[Workload]) -> None:
        self._workloads = workloads

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            # Not the archive's path: the hooks of the user's conftest.py must apply.
            path = collector.config.invocation_params.dir
            archive = Archive.from_parent(collector, name="mlperf", nodeid="mlperf", path=path)
            archive.workloads = self._workloads
            report.result.append(archive)
        return report


class Archive(pytest.Collector):
    """The node "mlperf", which holds the workloads."""

    workloads: list[Workload]

    def collect(self) -> Iterator[pytest.Item]:
        for workload in self.workloads:
            yield WorkloadItem.from_parent(self, name=workload.name, workload=workload)


class WorkloadItem(pytest.Item):
    """One workload as a test. Its gaps go to `-rP` and to the JUnit file."""

    def __init__(self, *, workload: Workload, **node_arguments: Any) -> None:
        super().__init__(**node_arguments)
        self._workload = workload

    def runtest(self) -> None:
        report = check_workload(self._workload)
        checks = checks_for(self)
        checks.count("workloads checked")
        for gap in report.gaps:
            checks.count(f"gaps measured by {gap.source}")
            self.user_properties += [("hpc_gap", gap.seconds), ("hpc_gap_source", gap.source)]
            if report.ok:  # a finding says it already
                self.add_report_section("call", "gap", str(gap))
        checks.enforce(report)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        # Rendering a traceback that nobody sees would take most of the run's time.
        if isinstance(excinfo.value, InvariantError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self._workload.folder, None, self.name
