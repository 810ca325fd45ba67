"""TEMPORARY: to be merged into plugins/pytest_private.py."""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pytest
from _pytest.config import default_plugins
from _pytest.junitxml import xml_key


def end_scopes_one_by_one(
    session: pytest.Session, next_item: pytest.Item | None
) -> Iterator[tuple[str, pytest.CallInfo[None]]]:
    """Like `end_scopes`, giving each scope's node id with how its teardown went."""
    state: Any = session._setupstate
    shared = next_item.listchain() if next_item else []
    for node in reversed([node for node in state.stack if node not in shared]):
        call = pytest.CallInfo.from_call(lambda n=node: state.teardown_exact(n.parent), "teardown")  # type: ignore[misc]
        yield node.nodeid, call


def is_unexpected_success(call: pytest.CallInfo[None]) -> bool:
    """Whether pytest raised this for a unittest case whose `expectedFailure` passed."""
    module = sys.modules.get("_pytest.unittest")
    if module is None or call.excinfo is None:
        return False
    return call.excinfo.tb.tb_frame.f_code is module.TestCaseFunction.addUnexpectedSuccess.__code__


def built_in_plugins() -> list[str]:
    """The modules that every pytest run imports."""
    return [f"_pytest.{name}" for name in default_plugins]


def last_failed(config: pytest.Config) -> set[str]:
    """The ids that `--lf` selects, if it was given."""
    plugin: Any = config.pluginmanager.get_plugin("lfplugin")
    return set(map(str, plugin.lastfailed)) if plugin and config.getoption("lf") else set()


def replace_last_failed(config: pytest.Config, old: str, new: Iterable[str]) -> None:
    """Change the ids that pytest will save for the next run's `--lf`."""
    if (plugin := config.pluginmanager.get_plugin("lfplugin")) is not None:
        plugin.lastfailed.pop(_node_id(old), None)
        plugin.lastfailed.update(dict.fromkeys(map(_node_id, new), True))


def stand_in_for_junit(config: pytest.Config, send: Callable[[str, str, str], None]) -> None:
    """Pass on what fixtures add to the JUnit file, as the arguments of `add_to_junit`."""

    def adder(nodeid: object) -> Callable[[str, object], None]:
        return lambda name, value: send(str(nodeid), name, str(value))

    stand_in: Any = types.ModuleType("junit")
    vars(stand_in).update(
        add_global_property=adder(""),
        node_reporter=lambda nodeid: types.SimpleNamespace(add_attribute=adder(nodeid)),
        family="xunit1",
    )
    config.stash[xml_key] = stand_in
    config.pluginmanager.register(stand_in, "hpcinvariants-junit")  # pytest will unregister it


def add_to_junit(config: pytest.Config, nodeid: str, name: str, value: str) -> None:
    """An attribute of that test or, with no id, a property of the suite."""
    if (xml := config.stash.get(xml_key, None)) is not None:
        add = (
            xml.node_reporter(_node_id(nodeid)).add_attribute if nodeid else xml.add_global_property
        )
        add(name, value)


def _node_id(text: str) -> Any:
    """From pytest 9.2, its own plugins know a test by an object and not by a string."""
    module = sys.modules.get("_pytest.nodeid")
    return module.NodeId.parse(text) if module else text


def is_the_whole_program() -> bool:
    """False if a script has called `pytest.main`, and will go on after it."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code.co_name.lstrip("_") == "console_main" for frame in frames)
