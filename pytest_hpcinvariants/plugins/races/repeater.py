"""Sets one test up, runs it and tears it down, many times within its call phase.

pytest has no public way to do that, so its private names are gathered here.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.races.runtime.scheduler import current


class Repeater:
    def __init__(self, item: pytest.Function) -> None:
        self._item: Any = item
        self._state: Any = item.session._setupstate
        self._stash: dict[Any, Any] = {}
        self._properties = 0
        self._tmp_path: Path | None = None

    def fixture_functions(self) -> list[Callable[..., object]]:
        definitions = self._item._fixtureinfo.name2fixturedefs.values()
        return [definition.func for overrides in definitions for definition in overrides]

    @contextlib.contextmanager
    def only_wider_fixtures(self) -> Iterator[None]:
        """Around the setup phase. Those are built once, outside the scheduler, as for any test."""
        self._item._request._fillfixtures = self._fill_wider_fixtures
        self._item.teardown = lambda: None  # Each run has its own.
        try:
            yield
        finally:
            del self._item.teardown

    def _fill_wider_fixtures(self) -> None:
        item = self._item
        for name in item.fixturenames:
            overrides = item._fixtureinfo.name2fixturedefs.get(name)
            # An unknown name is asked for too, so that it is the usual error of the setup.
            if name != "request" and (not overrides or overrides[-1].scope != "function"):
                item.funcargs[name] = item._request.getfixturevalue(name)

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Keep the finalizers of the real setup phase for the real teardown phase."""
        checks_for(self._item)  # Its figures add up over the runs.
        self._stash = dict(self._item.stash._storage)
        self._properties = len(self._item.user_properties)
        finalizers = self._state.stack.pop(self._item)
        self._item.config.pluginmanager.register(self)
        try:
            yield
        finally:
            self._item.config.pluginmanager.unregister(self)
            self._state.stack[self._item] = finalizers

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        """A wider fixture that is first asked for during a run must not belong to that run."""
        me = current() if fixturedef.scope != "function" else None
        with me.scheduler.released() if me else contextlib.nullcontext():
            return (yield)

    def run(self) -> None:
        item = self._item
        self._forget_last_run()
        item._initrequest()
        self._state.setup(item)
        item.runtest()
        # A unittest case collects its failures instead of raising them.
        if failures := vars(item).pop("_excinfo", None):
            raise failures[0].value
        checks_for(item).run_pending()

    def tear_down(self) -> None:
        """Run every finalizer, whatever the others raise."""
        item = self._item
        definition = item._request._fixture_defs.get("tmp_path")
        if definition is not None and definition.func.__module__ == "_pytest.tmpdir":
            self._tmp_path = definition.cached_result[0]
        finalizers, _ = self._state.stack.get(item, ([], None))
        errors = []
        while finalizers:
            try:
                finalizers.pop()()
            except BaseException as error:
                errors.append(error)
        self._state.stack.pop(item, None)
        if errors:
            raise errors[0]

    def _forget_last_run(self) -> None:
        """Only the last schedule's output, log, properties and temporary folder are kept."""
        item, plugins = self._item, self._item.config.pluginmanager
        # Fixtures keep state there, and the teardown of `tmp_path` removes an entry that it needs.
        item.stash._storage = dict(self._stash)
        del item.user_properties[self._properties :]
        if item.cls is not None:
            vars(item).pop("_instance", None)
            item._obj = None
        capture = plugins.get_plugin("capturemanager")
        if capture is not None and capture.is_globally_capturing():
            capture.read_global_capture()
        if (log := plugins.get_plugin("logging-plugin")) is not None:
            log.caplog_handler.clear()
            log.report_handler.clear()
        if self._tmp_path is not None:
            shutil.rmtree(self._tmp_path, ignore_errors=True)
