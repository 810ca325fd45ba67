"""In the controller: gives other plugins the results that were made on the ranks.

`rank/other_plugins` is the other half.
"""

from __future__ import annotations

import os
import re
import sys
import time
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_hpcinvariants.findings import Report
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.mpi import protocol
from pytest_hpcinvariants.plugins.mpi.keys import IDE_PLUGINS


def add_benchmarks(item: pytest.Item, by_rank: dict[int, Any]) -> Report:
    """Put the slowest rank's times into pytest-benchmark's table and files."""
    metadata = sys.modules["pytest_benchmark.stats"].Metadata
    slowest = max(by_rank.values(), key=lambda all_: sum(map(_mean_time, all_)))
    for data in slowest:
        fixture = types.SimpleNamespace(**data, cprofile_stats=None, has_error=False)
        fixture.fullname = item.nodeid
        benchmark = metadata(fixture, data["iterations"], data["options"])
        benchmark.stats.data.extend(data["times"])
        vars(item.config)["_benchmarksession"].benchmarks.append(benchmark)
    return Report()


def _mean_time(benchmark: dict[str, Any]) -> float:
    times: list[float] = benchmark["times"]
    return sum(times) / max(len(times), 1)


class JunitEntries:
    """Hears `record_testsuite_property` and `record_xml_attribute`. Equal entries count once."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._heard: set[tuple[str, ...]] = set()

    def of(self, item: pytest.Item, ranks: object) -> JunitEntries:
        return self

    def hear(self, rank: int, data: list[str]) -> None:
        if tuple(data) not in self._heard:
            self._heard.add(tuple(data))
            pytest_private.add_to_junit(self._config, *data)

    def explain(self) -> None:
        return None


def after_report(item: pytest.Item, report: pytest.TestReport) -> None:
    # syrupy saw no snapshot used here, and spares only those of tests that were skipped.
    if (snapshots := getattr(item.config, "_syrupy", None)) is not None:
        snapshots.ran_item(item.nodeid, "skipped")
    if report.failed:
        _tell_ide(item, report)


def _tell_ide(item: pytest.Item, report: pytest.TestReport) -> None:
    """VS Code hears of errors in fixtures only through this hook, which needs an exception."""
    hook = item.config.hook.pytest_exception_interact
    for listener in (each for each in hook.get_hookimpls() if each.plugin_name in IDE_PLUGINS):
        when: Any = report.when
        call = pytest.CallInfo.from_call(lambda: _raise(report.longreprtext), when)
        arguments = {"node": item, "call": call, "report": report}
        listener.function(*(arguments[name] for name in listener.argnames))


def _raise(text: str) -> None:
    raise RuntimeError(text)


def should_rerun(
    item: pytest.Item, runs: int, troubles: Sequence[protocol.Trouble], text: str
) -> bool:
    """Ask pytest-rerunfailures' settings about a test that has failed, and wait for its delay."""
    plugin: Any = sys.modules.get("pytest_rerunfailures")
    if plugin is None or not item.config.pluginmanager.is_registered(plugin):
        return False
    if runs > (plugin.get_reruns_count(item) or 0) or not plugin.get_reruns_condition(item):
        return False
    texts = [trouble.exception for trouble in troubles] or [text]
    types_seen = {name for trouble in troubles for name in trouble.exception_types}

    def matches(pattern: str | type) -> bool:
        if isinstance(pattern, type):
            return pattern.__qualname__ in types_seen
        return any(re.search(pattern, each) for each in texts)

    only, excepted = (
        plugin._get_rerun_filter_regex(item, name) or [] for name in ("only_rerun", "rerun_except")
    )
    if (only and not any(map(matches, only))) or any(map(matches, excepted)):
        return False
    time.sleep(plugin.get_reruns_delay(item))
    return True


def coverage_arguments(config: pytest.Config) -> dict[str, Any] | None:
    """Under `coverage run`: how the ranks must measure, to agree with this process."""
    if (running := _coverage_run(config)) is None:
        return None
    options = ["source", "source_pkgs", "branch", "include", "omit"]
    arguments = {name: running.get_option(f"run:{name}") for name in options}
    config_file = running.config.config_file or False
    return {**arguments, "config_file": config_file, "data_file": str(_rank_data_file(config))}


def combine_coverage(config: pytest.Config) -> None:
    if (running := _coverage_run(config)) is not None:
        base = _rank_data_file(config)
        for path in base.parent.glob(f"{base.name}.*"):
            data = sys.modules["coverage"].CoverageData(str(path))
            data.read()
            if data.measured_files():
                running.get_data().update(data)
            path.unlink()


def _coverage_run(config: pytest.Config) -> Any:
    """The measurement that this process is under, unless pytest-cov or a start-up hook has it."""
    coverage = sys.modules.get("coverage")
    is_inherited = {"COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG"} & os.environ.keys()
    if coverage is None or is_inherited or config.pluginmanager.has_plugin("_cov"):
        return None
    return coverage.Coverage.current()


def _rank_data_file(config: pytest.Config) -> Path:
    """Not in the temporary folder, which other hosts may not share."""
    return config.invocation_params.dir / f".coverage-ranks{os.getpid()}"
