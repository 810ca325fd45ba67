"""The `bandwidth` marker and fixture, and `--hpc-plots`."""

from __future__ import annotations

import importlib.util
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hpcinvariants.findings import Report
from pytest_hpcinvariants.plugins.checks import register_judge
from pytest_hpcinvariants.plugins.options import add_option, get_option
from pytest_hpcinvariants.plugins.ranks import WORLD

if TYPE_CHECKING:
    from pytest_hpcinvariants.bandwidth.clocks import Meeting
    from pytest_hpcinvariants.plugins.bandwidth.fixture import Bandwidth

PLOTS = pytest.StashKey[Path]()
MEETING: pytest.StashKey[Meeting] = pytest.StashKey()
_RECORDER: pytest.StashKey[Bandwidth] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    help = "Draw bytes over time against each bandwidth ceiling, as PNG files in DIR."
    add_option(parser, "--hpc-plots", help, metavar="DIR")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "bandwidth(limit, latency=0, burst=0, resolution=0, floor=None, across_ranks=False): "
        "fail if, in any window of time, the transfers recorded with the bandwidth fixture "
        'are faster than a link of this limit (such as "100 GiB/s") and latency.',
    )
    register_judge(config, "bandwidth", _judge_ranks)
    if folder := get_option(config, "--hpc-plots", _plot_folder, None):
        base = config.invocation_params.dir if config.getoption("hpc_plots") else config.rootpath
        config.stash[PLOTS] = base / folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    marker = item.get_closest_marker("bandwidth")
    if marker and marker.kwargs.get("across_ranks") and WORLD in item.config.stash:
        from mpi4py import MPI

        from pytest_hpcinvariants.bandwidth.clocks import meet

        # Before skips and fixtures, which could keep a rank from the barrier.
        item.stash[MEETING] = meet(MPI.COMM_WORLD.Barrier)
    yield
    if marker:
        _recorder_for(item)


def pytest_runtest_teardown(item: pytest.Item) -> None:
    # Items live to the end of the run, and transfers can be many.
    if _RECORDER in item.stash:
        del item.stash[_RECORDER]


@pytest.fixture
def bandwidth(request: pytest.FixtureRequest) -> Bandwidth:
    """Record transfers for the bandwidth marker's ceiling, which is checked as the test ends.

    Use `with bandwidth.transfer(nbytes):`, `begin(key, nbytes)` and `end(key)`,
    `record(nbytes, start, end)` or `add(read_trace(path))`; for simpy, `use_clock(env)` first.
    `stress(model)` searches for a workload that breaks a simpy model.
    `link(name, limit=...)` gives one more recorder, with a ceiling of its own.
    """
    return _recorder_for(request.node)


def _recorder_for(item: pytest.Item) -> Bandwidth:
    if _RECORDER not in item.stash:
        from pytest_hpcinvariants.plugins.bandwidth.fixture import Bandwidth

        item.stash[_RECORDER] = Bandwidth(item)
    return item.stash[_RECORDER]


def _judge_ranks(item: pytest.Item, shares: dict[int, Any]) -> Report:
    from pytest_hpcinvariants.plugins.bandwidth.fixture import judge_ranks

    return judge_ranks(item, shares)


def _plot_folder(text: str) -> Path | None:
    if text and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("plots need matplotlib: pip install matplotlib (the extra [plot])")
    return Path(text).expanduser() if text else None
