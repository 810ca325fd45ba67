"""A rank's standard streams and terminal.

Pytest's capture is off on a rank, whose output goes to its supervisor's files. That capture also
puts back, before each phase, the output streams that a test has replaced. Here we do the same.
"""

from __future__ import annotations

import io
import os
import sys

from pytest_hpcinvariants.mpi.channel import Connection
from pytest_hpcinvariants.mpi.supervisor.messages import Output
from pytest_hpcinvariants.mpi.supervisor.rank_files import RankFiles


class StandardStreams:
    def __init__(self, files: RankFiles) -> None:
        self._files = {1: files.stdout, 2: files.stderr}
        self._streams = {number: self._open(number) for number in self._files}

    def restore(self) -> None:
        for number, file in self._files.items():
            os.dup2(file, number)
            if self._streams[number].closed:
                self._streams[number] = self._open(number)
        sys.stdout, sys.stderr = self._streams[1], self._streams[2]

    @staticmethod
    def _open(number: int) -> io.TextIOWrapper:
        file = io.FileIO(number, "w", closefd=False)
        return io.TextIOWrapper(file, "utf-8", "replace", write_through=True)


class Terminal(io.TextIOBase):
    """Passes on what pytest writes during a test, such as live logs, and drops the rest."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self.is_open = False
        #: While a debugger is open, the text is part of its conversation.
        self.debugger_output: io.StringIO | None = None

    def write(self, text: str) -> int:
        if self.debugger_output is not None:
            self.debugger_output.write(text)
        elif self.is_open and text:
            self._channel.send(Output("stdout", text))
        return len(text)
