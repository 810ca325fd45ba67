"""Measures coverage on a rank, for the controller's pytest-cov or `coverage run` to combine."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import coverage
import pytest


class RankCoverage:
    """Stands in for pytest-cov, which on every rank would erase and combine the same files."""

    def __init__(self, arguments: dict[str, Any], by_test: bool) -> None:
        self._by_test = by_test
        self._coverage = coverage.Coverage(**arguments, data_suffix=True)
        # A rank may rightly never reach the code that is measured.
        quiet = ["no-data-collected", "module-not-imported", "module-not-measured"]
        self._coverage.set_option("run:disable_warnings", quiet)
        self._coverage.start()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if self._by_test:
            self._coverage.switch_context(f"{item.nodeid}|run")
        is_exempt = item.get_closest_marker("no_cover") is not None
        if is_exempt:
            self._coverage.stop()
        try:
            return (yield)
        finally:
            if is_exempt:
                self._coverage.start()
            self._coverage.save()  # the next test may get this rank killed

    def pytest_unconfigure(self) -> None:
        self._coverage.stop()
        self._coverage.save()
