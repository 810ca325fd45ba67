"""The option `--hpc-sanitize`."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from pytest_hpcinvariants.findings import Report
from pytest_hpcinvariants.plugins.checks import register_judge
from pytest_hpcinvariants.plugins.options import add_option, get_option
from pytest_hpcinvariants.plugins.ranks import WORLD

_BY_DEFAULT = pytest.StashKey[bool]()
#: On a rank: the live fixtures that are wider than a test, and their values.
_WIDER_FIXTURES = pytest.StashKey[dict[object, object]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_option(
        parser,
        "--hpc-sanitize",
        "Watch the mpi4py calls of every mpi test, and fail at a misuse: a buffer changed in "
        "flight, mismatched types or collectives, a deadlock, a leaked request, and more.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_BY_DEFAULT] = get_option(config, "--hpc-sanitize", bool, False)
    config.stash[_WIDER_FIXTURES] = {}
    register_judge(config, "sanitizer", _judge)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    if WORLD not in item.config.stash or not _is_sanitized(item):
        return (yield)
    from pytest_hpcinvariants.plugins.sanitizer.run import sanitizing

    with sanitizing(item, item.config.stash[_WIDER_FIXTURES]):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    # In every test on a rank, since a later one may be sanitized.
    value = yield
    if WORLD in request.config.stash and request.scope != "function":
        fixtures = request.config.stash[_WIDER_FIXTURES]
        fixtures[fixturedef] = value
        request.addfinalizer(lambda: fixtures.pop(fixturedef, None))
    return value


def _is_sanitized(item: pytest.Item) -> bool:
    from pytest_hpcinvariants.plugins.mpi import marker

    try:
        choice = marker.spec_of(item).sanitize if marker.is_marked(item) else False
    except ValueError:  # the runner reports a bad marker
        return False
    return item.config.stash[_BY_DEFAULT] if choice is None else choice


def _judge(item: pytest.Item, by_rank: dict[int, Any]) -> Report:
    from pytest_hpcinvariants.plugins.sanitizer.judge import judge

    return judge(item, by_rank)
