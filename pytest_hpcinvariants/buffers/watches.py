"""Holds a buffer of `buffers.watch` until it is time to inspect it.

That is at the end of its `with` block, or else when the fixture sweeps it as the test ends.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from pytest_hpcinvariants.buffers.inspection import (
    IdHistory,
    follow_write_id,
    inspect_buffer,
    validate,
)
from pytest_hpcinvariants.buffers.layouts import Layout
from pytest_hpcinvariants.buffers.memory import FreedMemoryError, address, as_array, is_owned_by_mpi
from pytest_hpcinvariants.findings import Finding, is_ignored
from pytest_hpcinvariants.frames import user_location

__tracebackhide__ = True

#: A write id, or a function that gives it when the buffer is inspected.
LateId = int | Callable[[], int] | None


class Watch:
    """One watched buffer, which can serve as a `with` block.

    Leaving the block never raises, since other ranks may be waiting in the next collective.
    """

    def __init__(self, buffer: Any, layout: Layout, expected_id: LateId, min_id: LateId) -> None:
        validate(layout, expected_id, min_id)
        self.in_block = False
        self.address = address(as_array(buffer))
        self._buffer = buffer
        self._layout = layout
        self._ids = (expected_id, min_id)
        self._location = user_location()
        self._history: IdHistory | None = follow_write_id(buffer, layout)
        self._final: list[Finding] | None = None

    def __enter__(self) -> Any:
        if self.in_block or self._final is not None:
            raise RuntimeError("a watch serves one `with` block: call buffers.watch() again")
        self.in_block = True
        return self._buffer

    def __exit__(self, *error: object) -> None:
        self._finish(self._inspect())

    def sweep(self) -> list[Finding]:
        """The findings from the end of the block; if it is still open or there was none, of now."""
        if self._final is not None:
            return self._final
        if self.in_block:
            return self._inspect()
        if is_owned_by_mpi(self._buffer):
            return self._finish(
                self._unchecked(
                    "MPI owns its memory, which may be freed before the test ends. Use "
                    "`with buffers.watch(memory, layout):` and free the memory after the block"
                )
            )
        return self._finish(self._inspect())

    def _finish(self, findings: list[Finding]) -> list[Finding]:
        # The memory may now be freed, and its address given to a buffer with ids of its own.
        self._buffer = self._history = None
        self._final, self.in_block = findings, False
        return findings

    def _inspect(self) -> list[Finding]:
        expected_id, min_id = (given() if callable(given) else given for given in self._ids)
        try:
            report = inspect_buffer(self._buffer, self._layout, expected_id, min_id)
        except FreedMemoryError as error:
            return self._unchecked(f"{error}. End the `with buffers.watch(...)` block first")
        findings = [
            dataclasses.replace(finding, location=self._location)
            for finding in report.findings
            if not is_ignored(finding.rule)
        ]
        if findings:
            last = findings[-1]
            findings[-1] = dataclasses.replace(last, message=f"{last.message}\n\n{report.dump()}")
        return findings

    def _unchecked(self, reason: str) -> list[Finding]:
        message = f"{self._layout.name} was not inspected: {reason}."
        return [Finding("nothing-checked", message, location=self._location)]
