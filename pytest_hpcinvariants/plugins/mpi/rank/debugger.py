"""Connects a debugger on a rank to the user's terminal, which the controller has.

Pytest opens the debugger as always, of the class that `--pdbcls` names. We only swap the streams
under it, so that each line it reads is asked of the controller. `controller/debugger` answers.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Generator
from typing import Any, Literal

import pytest

from pytest_hpcinvariants.plugins.mpi import protocol
from pytest_hpcinvariants.plugins.mpi.rank.link import Link
from pytest_hpcinvariants.plugins.mpi.rank.streams import Terminal


class RankDebugger(io.TextIOBase):
    """A pytest plugin, and the debugger's standard input."""

    def __init__(self, link: Link, terminal: Terminal) -> None:
        self._link = link
        self._terminal = terminal
        # Written in C, so that `step` does not go into it at each `print`.
        self._output = io.StringIO()
        self._replaced: dict[str, Any] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._replaced)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        self._tell("prompting")
        return self._link.wait_for(protocol.DebuggerInput).line

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_exception_interact(self, node: pytest.Item) -> Generator[None, None, None]:
        if node.config.getoption("usepdb", False):
            self._open()  # before pytest writes the traceback
        yield
        self.leave()

    def pytest_enter_pdb(self, pdb: Any) -> None:
        pdb.stdin, pdb.stdout = self, self._output
        self._open()
        if interaction := getattr(pdb, "interaction", None):
            # After `continue`, a breakpoint stops here with no word to pytest.
            def reopening(*args: Any) -> Any:
                self._open()
                return interaction(*args)

            pdb.interaction = reopening

    def pytest_leave_pdb(self) -> None:
        self.leave()

    def leave(self) -> None:
        if self.is_open:
            for name, stream in self._replaced.items():
                if getattr(sys, name) in (self, self._output):  # else capsys has resumed
                    setattr(sys, name, stream)
            self._replaced, self._terminal.debugger_output = {}, None
            self._tell("left")

    def _open(self) -> None:
        if not self.is_open:
            self._replaced = {name: getattr(sys, name) for name in ("stdin", "stdout", "stderr")}
            self._terminal.debugger_output = self._output
            self._tell("busy")
        vars(sys).update(stdin=self, stdout=self._output, stderr=self._output)

    def _tell(self, state: Literal["busy", "prompting", "left"]) -> None:
        self._link.channel.send(
            protocol.DebuggerText(self._link.serial, self._output.getvalue(), state)
        )
        self._output.seek(0)
        self._output.truncate()
