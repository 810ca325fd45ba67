"""Pytest glue for the buffers family."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hpcinvariants.findings import Finding, Report
from pytest_hpcinvariants.plugins.buffers.keys import SWEEP_MODE, UPDATE_FLAG, UPDATES_JUDGE
from pytest_hpcinvariants.plugins.checks import checks_for, register_judge
from pytest_hpcinvariants.plugins.options import (
    add_option,
    bind_marker,
    did_you_mean,
    get_option,
    misuse,
)

if TYPE_CHECKING:
    from pytest_hpcinvariants.plugins.buffers.fixture import Buffers

_FIRST_UPDATES = pytest.StashKey[dict[str, tuple[str, str]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_option(
        parser,
        "--hpc-inspect-buffers",
        "What a finding on a watched buffer does: fail the test (the default), warn, "
        "or off, which skips the sweep.",
        metavar="{fail,warn,off}",
    )
    # No ini twin: left on in a file, it would make every assert_stored pass.
    add_option(
        parser,
        UPDATE_FLAG,
        "Write the .npy files of buffers.assert_stored that are missing or differ.",
        ini=False,
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "buffers(unchanged): fail if the test changes one bit of the arguments with these names, "
        'as in buffers(unchanged=["grid"]).',
    )
    config.stash[SWEEP_MODE] = get_option(config, "--hpc-inspect-buffers", _sweep_mode, "fail")
    register_judge(config, UPDATES_JUDGE, _judge_updates)


@pytest.fixture
def buffers(request: pytest.FixtureRequest) -> Iterator[Buffers]:
    """Say what arrays may hold and where they may change, and be told the index when they do not.

    Snapshots: snapshot(a), unchanged(a, b), assert_stored(a, name), assert_same_on_all_ranks(a).
    Guards: guarded(shape, dtype), assert_written(a). Layouts: watch(a, layout).
    """
    from pytest_hpcinvariants.plugins.buffers.fixture import opened

    with opened(request.node) as fixture:
        yield fixture


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if item.get_closest_marker("buffers") is not None:
        _keep_unchanged(item)


def _keep_unchanged(item: pytest.Item) -> None:
    arguments = getattr(item, "funcargs", {})
    names = _marked_names(item)
    if not names and "buffers" not in arguments:
        message = 'the buffers marker names no argument: write buffers(unchanged=["grid"])'
        checks_for(item).at_end(lambda: Report([Finding("nothing-checked", message)]))
    for name in names:
        if name not in arguments:
            hint = did_you_mean(name, arguments)
            misuse(item, f"buffers(unchanged=...): the test has no argument {name!r}{hint}")
        _keep_one_unchanged(item, name, arguments[name])


def _keep_one_unchanged(item: pytest.Item, name: str, buffer: Any) -> None:
    from pytest_hpcinvariants.buffers.snapshots import Snapshot, findings_of

    try:
        snapshot = Snapshot(buffer)
    except (TypeError, ValueError) as error:
        misuse(item, f"buffers(unchanged=...): {name}: {error}")
    checks = checks_for(item)
    checks.count("buffers checked")
    checks.at_end(lambda: Report(findings_of(snapshot, name=name)), even_after_failure=True)


def _marked_names(item: pytest.Item) -> list[str]:
    """The names from the markers of the test, its class and its module."""
    names: list[str] = []
    for marker in item.iter_markers("buffers"):
        try:
            given = bind_marker(marker, ["unchanged"], positional=1).get("unchanged", [])
        except ValueError as error:
            misuse(item, str(error))
        given = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
        if not all(isinstance(name, str) for name in given):
            misuse(item, 'buffers(unchanged=...) takes names of arguments, as in ["grid"]')
        names += given
    return list(dict.fromkeys(names))


def _sweep_mode(text: str) -> str:
    if text not in ("fail", "warn", "off"):
        raise ValueError(f"{text!r} is not one of fail, warn and off")
    return text


def _judge_updates(item: pytest.Item, updates: dict[int, list[list[str]]]) -> Report:
    """Fail an update in which ranks, rank counts or calls put different arrays in one file."""
    first_updates = item.config.stash.setdefault(_FIRST_UPDATES, {})
    findings: dict[str, Finding] = {}
    for rank, files in sorted(updates.items()):
        writer = f"{item.name} on rank {rank}" if len(updates) > 1 else item.name
        for file, name, contents in files:
            first_contents, first_writer = first_updates.setdefault(file, (contents, writer))
            if contents != first_contents:
                message = (
                    f"{name!r} is one file, but {first_writer} and {writer} gave it different "
                    f"arrays.\nRun without {UPDATE_FLAG} to see how they differ."
                )
                findings.setdefault(file, Finding("stored-mismatch", message))
    return Report(list(findings.values()))
