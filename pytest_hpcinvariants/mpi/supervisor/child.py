"""The keeper of a rank that the user launched: its child, so it cannot see an exit code."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import NoReturn

from pytest_hpcinvariants.mpi.stacks import last_words
from pytest_hpcinvariants.mpi.supervisor.parent import Keeper
from pytest_hpcinvariants.mpi.supervisor.rank_files import read_text

_EXIT_SECONDS = 2.0


class Bystander(Keeper):
    def keep(self) -> NoReturn:
        try:
            self.serve([], polling=True)
            self._signal(signal.SIGHUP)  # see `LastWords`: the rank exits with code 1
            give_up = time.monotonic() + _EXIT_SECONDS
            while self._is_alive() and time.monotonic() < give_up:
                time.sleep(0.01)
            self._signal(signal.SIGKILL)
            self.remove_segments()
        finally:
            os._exit(0)

    @staticmethod
    def dismiss(pid: int) -> None:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def check(self, ready: list[int]) -> None:
        if not self._is_alive() or last_words(read_text(self.files.stack)):
            time.sleep(0.1)  # the stack follows the last words
            self.report_end(None)

    def _is_alive(self) -> bool:
        return os.getppid() == self.pid

    def _signal(self, number: int) -> None:
        if self._is_alive():
            os.kill(self.pid, number)
