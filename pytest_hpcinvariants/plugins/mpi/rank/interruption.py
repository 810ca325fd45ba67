"""Lets a rank that is about to be killed clean up first.

The supervisor sends a signal, and its handler raises an exception in the test. Then `finally`
blocks and fixtures run, so a lock file or a server does not outlive the test.
"""

from __future__ import annotations

import signal

import pytest

from pytest_hpcinvariants.mpi.channel import Connection
from pytest_hpcinvariants.mpi.supervisor.rank_files import INTERRUPT_SIGNAL
from pytest_hpcinvariants.plugins.mpi import protocol


class RankStopped(BaseException):
    """Like KeyboardInterrupt, it passes through `except Exception`."""


class Interruption:
    def __init__(self, channel: Connection) -> None:
        self.has_come = False
        #: What to raise. There is nothing to stop between tests.
        self.exception: type[BaseException] | None = None
        self._channel = channel
        signal.signal(INTERRUPT_SIGNAL, self._handle)

    def during_test(self) -> None:
        self.exception = RankStopped

    def during_teardown(self) -> None:
        # Pytest goes on to the other finalizers only after an exception of a kind that it knows.
        self.exception = pytest.fail.Exception

    def _handle(self, *args: object) -> None:
        self.has_come = True
        if not self._channel.is_sending:  # or half a message would be left in the channel
            self._channel.send(protocol.Interrupted())
            if self.exception is not None:
                raise self.exception("the controller has stopped this rank")
