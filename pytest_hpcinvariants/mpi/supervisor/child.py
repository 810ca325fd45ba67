"""The supervisor of a rank that the user launched, as in `mpiexec -n 4 pytest`.

It is forked from its rank, so it cannot see an exit code. Instead the rank's `CrashReporter`
holds an ending rank back, and this supervisor sees what it has written.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import NoReturn

from pytest_hpcinvariants.mpi.supervisor.base import POLL_SECONDS, Supervisor
from pytest_hpcinvariants.mpi.supervisor.messages import Ended
from pytest_hpcinvariants.mpi.supervisor.rank_files import size_of

_DUMP_SECONDS = 0.1
_HANGUP_SECONDS = 2.0


class ChildSupervisor(Supervisor):
    def run(self) -> NoReturn:
        try:
            self.serve([], polling=True)
            if self.exit_seconds and not self._ends_within(self.exit_seconds):
                os.write(2, b"hpcinvariants: a rank hung in MPI_Finalize, and was killed\n")
            self.send_signal(signal.SIGHUP)  # see `CrashReporter`: the rank exits with code 1
            self._ends_within(_HANGUP_SECONDS)
            self.send_signal(signal.SIGKILL)
            self.remove_segments()
        finally:
            os._exit(0)

    def check(self, ready: list[int]) -> None:
        if not self._is_alive() or size_of(self.files.crash):
            time.sleep(_DUMP_SECONDS)
            self.report_end(Ended("itself", None, self.files.state(self.files.crash)))

    def send_signal(self, number: int) -> None:
        if self._is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _is_alive(self) -> bool:
        return os.getppid() == self.pid

    def _ends_within(self, seconds: float) -> bool:
        give_up = time.monotonic() + seconds
        while self._is_alive() and time.monotonic() < give_up:
            time.sleep(POLL_SECONDS / 4)
        return not self._is_alive()
