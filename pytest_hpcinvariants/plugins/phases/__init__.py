"""The hooks of the `phases` marker and fixture, and of the option `--hpc-mlperf`.

The work is in `fixture` and `mlperf`, which are imported only by a run that needs them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_hpcinvariants.findings import Report
from pytest_hpcinvariants.plugins.checks import register_judge
from pytest_hpcinvariants.plugins.options import add_option, get_option

if TYPE_CHECKING:
    from pytest_hpcinvariants.plugins.phases.fixture import Phases


def pytest_addoption(parser: pytest.Parser) -> None:
    add_option(
        parser,
        "--hpc-mlperf",
        "Check the checkpointing workloads of an MLPerf Storage archive, or of a folder within "
        "one, against rule 4.7.1: one test for each workload.",
        metavar="DIR",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "phases(structure): at the test's end, check the invocations timed with "
        "phases.invocation(...) against a Structure: their counts, order, overlap and gaps.",
    )
    register_judge(config, "phases", _judge)
    if get_option(config, "--hpc-mlperf", str, None) is not None:
        from pytest_hpcinvariants.plugins.phases.mlperf import collect_archive

        collect_archive(config)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("phases") is not None:
        from pytest_hpcinvariants.plugins.phases.fixture import start_timing

        start_timing(item)


@pytest.fixture
def phases(request: pytest.FixtureRequest) -> Phases:
    """Time a benchmark's invocations, and look at the page cache between them.

    `with phases.invocation(write=10, read=0):` times one run for the `phases` marker.
    `phases.evict(path)` drops a file or folder from the page cache, without root, and
    `phases.assert_cold(path)` fails if any of it is cached.
    """
    from pytest_hpcinvariants.plugins.phases.fixture import Phases

    return Phases(request.node)


def _judge(item: pytest.Item, by_rank: dict[int, Any]) -> Report:
    from pytest_hpcinvariants.plugins.phases.fixture import judge

    return judge(item, by_rank)
