"""The `buffers` marker: snapshots of a test's arguments, compared when its body ends."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_hpcinvariants.buffers.containers.walk import UnreadableError
from pytest_hpcinvariants.buffers.snapshots import Snapshot, findings_of
from pytest_hpcinvariants.findings import Finding, Report
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.options import bind_marker, did_you_mean, misuse

__tracebackhide__ = True


def keep_unchanged(item: pytest.Item) -> None:
    """Take the snapshots of the arguments as they are now, and leave their checks pending."""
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
    try:
        snapshot = Snapshot(buffer)
    except UnreadableError as error:
        misuse(item, f"buffers(unchanged=...): {name}{error.path}: {error.reason}")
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
