"""The private names of pytest and Python that running tests elsewhere cannot do without."""

from __future__ import annotations

import contextlib
import subprocess
from pathlib import Path
from typing import IO, Any

import pytest
from _pytest.junitxml import xml_key
from _pytest.runner import runtestprotocol
from _pytest.skipping import Xfail, evaluate_skip_marks, xfailed_key


def run_unreported(item: pytest.Item, next_item: pytest.Item | None) -> None:
    """The public hook also feeds every reporter, which on a rank nobody reads."""
    runtestprotocol(item, log=False, nextitem=next_item)


def end_scopes(item: pytest.Item, next_item: pytest.Item | None) -> None:
    """Tear down the fixtures that `next_item` does not share, without having run `item`."""
    state = item.session._setupstate
    if state.stack:
        capture: Any = item.config.pluginmanager.get_plugin("capturemanager")
        with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
            state.teardown_exact(next_item)


def active_xfail(item: pytest.Item) -> Xfail | None:
    """The xfail marker as pytest evaluated it, needed before the test can crash."""
    return item.stash.get(xfailed_key, None)


def skip_reason(item: pytest.Item) -> str | None:
    skip = evaluate_skip_marks(item)
    return None if skip is None else skip.reason


def base_temporary_folder(config: pytest.Config) -> Path:
    """Public only as a fixture, and the controller runs none."""
    factory: pytest.TempPathFactory | None = vars(config).get("_tmp_path_factory")
    if factory is None:
        raise pytest.UsageError("tests on ranks need pytest's tmpdir plugin: drop -p no:tmpdir")
    return factory.getbasetemp()


def move_temporary_folder(config: pytest.Config, folder: Path) -> None:
    """Ranks that shared one --basetemp would each empty it, at their first `tmp_path`."""
    folder.mkdir(parents=True)
    vars(config)["_tmp_path_factory"]._basetemp = folder


def redirect_terminal(config: pytest.Config, file: IO[str]) -> IO[str] | None:
    """Return the file that was in use. The reporter must stay: assertion messages use it."""
    if not config.pluginmanager.has_plugin("terminalreporter"):
        return None
    writer: Any = config.get_terminal_writer()
    before: IO[str] = writer._file
    writer._file = file
    return before


def unregister_result_writers(config: pytest.Config) -> None:
    """For a process that becomes a rank only after the JUnit and cache plugins were set up."""
    plugins = config.pluginmanager
    writers = [plugins.get_plugin(name) for name in ("lfplugin", "nfplugin", "stepwiseplugin")]
    if xml_key in config.stash:
        writers.append(config.stash[xml_key])
        del config.stash[xml_key]
    for writer in filter(None, writers):
        plugins.unregister(writer)


def restore_subtest_labels(report: pytest.TestReport, serialized: dict[str, Any]) -> None:
    """Pytest takes the `repr` of each label again when it deserializes: i=1 becomes i='1'."""
    if "_subtest.context" in serialized:
        vars(report)["context"].kwargs.update(serialized["_subtest.context"]["kwargs"])


def interpreter_flags() -> list[str]:
    """Such as -O and -X dev. The standard library's multiprocessing uses the same function."""
    flags: list[str] = vars(subprocess)["_args_from_interpreter_flags"]()
    return flags
