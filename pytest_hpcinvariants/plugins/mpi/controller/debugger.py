"""Lends the user's terminal to the ranks that have stopped in a debugger, one at a time.

The debugger itself runs on the rank; see `rank/debugger`. No timeout runs meanwhile.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_hpcinvariants.plugins.mpi import protocol
from pytest_hpcinvariants.plugins.mpi.controller.attempt import Attempt
from pytest_hpcinvariants.plugins.mpi.controller.pool import Pool
from pytest_hpcinvariants.wording import format_ranks

#: For other ranks to reach the same breakpoint, so that the lowest is the first to be shown.
_GATHER_SECONDS = 1.0
#: For a rank to answer a command, before another that has stopped gets its turn.
_TURN_SECONDS = 5.0
_SWITCH = re.compile(r"\s*rank\s+(\d+)\s*")


def debug(pool: Pool, attempt: Attempt) -> None:
    """Returns when no rank is in the debugger, or one has quit it or died."""
    with _terminal(attempt.item.config):
        _DebuggingSession(pool, attempt).run()


def decline(pool: Pool, attempt: Attempt) -> None:
    """For a run that nobody watches: each rank goes on at once."""
    for rank, said in list(attempt.debuggers.items()):
        del attempt.debuggers[rank]
        if said.state == "prompting":
            pool.tell(rank, protocol.DebuggerInput("continue\n"))


class _DebuggingSession:
    def __init__(self, pool: Pool, attempt: Attempt) -> None:
        self._pool = pool
        self._attempt = attempt
        self._debuggers = attempt.debuggers
        self._rank: int | None = None

    def run(self) -> None:
        pool = self._pool
        pool.listen_until(lambda: len(self._prompting()) == pool.job.size, _GATHER_SECONDS)
        while self._is_wanted():
            if self._rank in self._prompting():
                self._converse(self._rank)
            elif not pool.listen_until(self._has_answered, _TURN_SECONDS) or self._has_left():
                self._pass_turn()

    def _is_wanted(self) -> bool:
        for rank, said in list(self._debuggers.items()):
            if (rank == self._rank and said.state != "prompting") or said.state == "left":
                print(said.text, end="", flush=True)
                said.text = ""
            if said.state == "left" or self._pool.job.members[rank].end:
                del self._debuggers[rank]
        return bool(self._debuggers) and self._attempt.stop is None

    def _prompting(self) -> list[int]:
        return sorted(rank for rank, said in self._debuggers.items() if said.state == "prompting")

    def _has_left(self) -> bool:
        return self._rank not in self._debuggers

    def _has_answered(self) -> bool:
        if self._rank is None or self._has_left():
            return any(self._is_settled(rank) for rank in self._debuggers)
        return self._is_settled(self._rank)

    def _is_settled(self, rank: int) -> bool:
        return self._debuggers[rank].state != "busy" or bool(self._pool.job.members[rank].end)

    def _pass_turn(self) -> None:
        if waiting := [rank for rank in self._prompting() if rank != self._rank]:
            if not self._has_left():
                print(f"\nrank {self._rank} is still running, and may be waiting for another rank.")
            self._turn_to(waiting[0])

    def _turn_to(self, rank: int) -> None:
        self._rank = rank
        print(f"\n----- debugging rank {rank} of {self._pool.job.size} -----")
        if running := [other for other in self._attempt.records if other not in self._debuggers]:
            print(self._pool.positions(running))
        if stopped := [other for other in self._debuggers if other != rank]:
            print(f"{format_ranks(stopped)} stopped too: `rank {min(stopped)}` moves there.")

    def _converse(self, rank: int) -> None:
        said = self._debuggers[rank]
        text, newline, prompt = said.text.rpartition("\n")
        print(text, end=newline)
        said.text = prompt
        line = _read_line(f"[rank {rank}] {prompt}")
        if switch := _SWITCH.fullmatch(line):
            self._switch(int(switch[1]))
        else:
            said.text, said.state = "", "busy"
            self._pool.tell(rank, protocol.DebuggerInput(line))

    def _switch(self, rank: int) -> None:
        if self._pool.listen_until(lambda: rank in self._prompting(), _GATHER_SECONDS):
            self._turn_to(rank)
        else:
            print(f"rank {rank} has not stopped. Only {format_ranks(self._prompting())} did.")


def _read_line(prompt: str) -> str:
    """With its line break, or "" at the end of input, as `readline` gives it."""
    try:
        return input(prompt) + "\n"
    except EOFError:
        return ""


@contextlib.contextmanager
def _terminal(config: pytest.Config) -> Iterator[None]:
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    if capture is not None:
        capture.suspend_global_capture(in_=True)
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` its line editing)
    try:
        yield
    finally:
        sys.stdout.flush()
        if capture is not None:  # as it was: only standard input is held between tests
            capture.resume_global_capture()
            capture.suspend_global_capture()
