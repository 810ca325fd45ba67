"""The `deadline_race` marker and fixture, and `--hpc-replay`."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_hpcinvariants.plugins.options import (
    add_option,
    get_option,
    marker_arguments,
    misuse,
    refuse_late_marker,
)
from pytest_hpcinvariants.plugins.races.keys import REPLAY, token_id

if TYPE_CHECKING:
    from pytest_hpcinvariants.plugins.races.fixture import DeadlineRace

_KEYWORDS = ("schedules", "preemptions", "deadlines", "allow", "seed")


def pytest_addoption(parser: pytest.Parser) -> None:
    help = "Run only the test and the schedule of a deadline race, by the token that it printed."
    add_option(parser, "--hpc-replay", help, metavar="TOKEN", ini=False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "deadline_race(schedules=None, preemptions=2, deadlines=2, allow=TIMEOUT_ERRORS, seed=0): "
        "run the test many times on a virtual clock, making its timeouts collide with the "
        "completions that they wait for. For threads, asyncio and simpy.",
    )
    if config.getoption("hpc_replay") is not None:
        from pytest_hpcinvariants.races.search.tokens import ReplayToken

        config.stash[REPLAY] = get_option(config, "--hpc-replay", ReplayToken.parse, None)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    token = config.stash.get(REPLAY, None)
    if token is None:
        return
    wanted = [item for item in items if token_id(item) == token.test]
    if not wanted:
        raise pytest.UsageError(
            f"--hpc-replay: the token {token} fits none of the collected tests. "
            "Its test was not selected, or has been renamed or moved."
        )
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = wanted


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    arguments = marker_arguments(item, "deadline_race", _KEYWORDS, positional=0)
    if arguments is None:
        yield
        if item.get_closest_marker("deadline_race") is not None:
            refuse_late_marker(item, "deadline_race")
        return None
    if item.get_closest_marker("mpi") is not None:
        misuse(
            item,
            "the deadline_race and mpi markers cannot be used together: one schedule cannot "
            "span several processes. Test the timeouts with threads in place of ranks.",
        )
    for other in filter(item.get_closest_marker, ("buffers", "bandwidth", "phases")):
        misuse(
            item,
            f"the deadline_race and {other} markers cannot be used together: {other} judges one "
            f"run, not many. Call its checks from inside the test instead.",
        )
    if not isinstance(item, pytest.Function):
        misuse(item, "the deadline_race marker is for test functions")
    from pytest_hpcinvariants.plugins.races.raced_test import RacedTest

    with RacedTest(item, arguments).setting_up():
        return (yield)


@pytest.fixture
def deadline_race(request: pytest.FixtureRequest) -> DeadlineRace:
    """Race timeouts against the completions that they wait for.

    In a test marked `deadline_race`, `.injected` lists the deadlines fired so far, and
    `.raced()` and `.guard()` say which waits to race. In any other test, `.native(argv)` races
    the timed waits of a C or C++ program.
    """
    from pytest_hpcinvariants.plugins.races.fixture import DeadlineRace

    return DeadlineRace(request.node)
