"""On a rank: makes plugins that gather results in memory work, or keeps them from doing harm.

`controller/other_plugins` is the other half.
"""

from __future__ import annotations

import fcntl
import math
import types
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.ranks import ControllerLink

if TYPE_CHECKING:
    from pytest_hpcinvariants.mpi.world import PrivateWorld

#: How long a rank that calls `benchmark` waits for the others to do so too.
_PATIENCE_SECONDS = 5.0


def adapt(config: pytest.Config, world: PrivateWorld, controller: ControllerLink) -> None:
    pytest_private.stand_in_for_junit(config, lambda *entry: controller.send("junit", entry))
    if (benchmarks := getattr(config, "_benchmarksession", None)) is not None:
        config.pluginmanager.register(_Benchmarks(benchmarks, world))
    if (snapshots := getattr(config, "_syrupy", None)) is not None:
        config.pluginmanager.register(_Snapshots(snapshots))


class _Snapshots:
    """syrupy writes as the run ends, and then deletes the snapshots that it did not use."""

    def __init__(self, session: Any) -> None:
        self._session = session
        session.finish, session.report = lambda: 0, types.SimpleNamespace(lines=[])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            if self._session.update_snapshots:
                with item.path.open() as lock:  # one file holds a module's snapshots
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    self._session.flush_snapshot_write_queue()


class _Benchmarks:
    """Sends pytest-benchmark's times to the controller, which has the table and the files."""

    def __init__(self, session: Any, world: PrivateWorld) -> None:
        self._session = session
        self._world = world
        session.save = session.autosave = session.json = session.compare_fail = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        fixture = getattr(item, "funcargs", {}).get("benchmark")
        if not hasattr(fixture, "_calibrate_timer"):
            return (yield)
        calibration = _JointCalibration(fixture, self._world) if self._world.comm else None
        try:
            yield
        finally:
            measured, self._session.benchmarks[:] = list(self._session.benchmarks), []
            if calibration is not None:
                calibration.finish()
        if measured:
            checks_for(item).across_ranks("benchmark", [_as_data(each) for each in measured])


def _as_data(benchmark: Any) -> dict[str, Any]:
    data: dict[str, Any] = benchmark.as_dict(include_data=False, stats=False)
    return {**data, "iterations": benchmark.iterations, "times": benchmark.stats.data}


class _JointCalibration:
    """The number of rounds follows from the times measured. If each rank went by its own, they
    would call a collective a different number of times, so all go by the slowest."""

    def __init__(self, fixture: Any, world: PrivateWorld) -> None:
        self._fixture = fixture
        self._world = world
        self._votes = 0
        self._calibrate = fixture._calibrate_timer
        fixture._calibrate_timer = self._calibrate_together

    def finish(self) -> None:
        """Each rank answers the roll call, if only now and to say that it is not coming."""
        while self._votes < 2:
            self._largest(math.inf, patience=0)

    def _calibrate_together(self, runner: Callable[[range], float]) -> Any:
        fixture = self._fixture
        precision = self._largest(fixture._get_precision(fixture._timer), _PATIENCE_SECONDS)
        # A rank that came late must learn that we have stopped waiting for it.
        if self._largest(precision, math.inf if precision < math.inf else 0) == math.inf:
            return self._calibrate(runner)
        fixture._get_precision = lambda timer: precision
        warmup, fixture._warmup = fixture._warmup, 0  # its length here is read off the clock
        calibrated = self._calibrate(lambda loops: self._largest(runner(loops), math.inf))
        fixture._warmup = warmup
        if getattr(fixture, "_precision", None) is not None:  # it stops when the times settle
            until_precise = fixture._run_until_precise
            fixture._run_until_precise = lambda _, *args: until_precise(
                lambda loops: self._largest(runner(loops), math.inf), *args
            )
        return calibrated

    def _largest(self, value: float, patience: float) -> float:
        self._votes += 1
        largest = self._world.largest(value, patience)
        return math.inf if largest is None else largest
