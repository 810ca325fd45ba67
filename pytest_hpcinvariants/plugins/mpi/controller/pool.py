"""A warm pool: ranks that have collected the tests, and run those that they are sent."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Literal

from pytest_hpcinvariants.mpi.channel import Message
from pytest_hpcinvariants.mpi.diagnosis import (
    describe_deaths,
    describe_exit,
    describe_positions,
    died_by_itself,
    quote_output,
)
from pytest_hpcinvariants.mpi.launch.job import Event, Job, Member
from pytest_hpcinvariants.mpi.launch.vendors import LaunchError
from pytest_hpcinvariants.plugins.mpi.controller.attempt import Attempt, Record
from pytest_hpcinvariants.units import format_duration
from pytest_hpcinvariants.wording import plural

#: How long the other ranks may stay busy after one has failed.
GRACE_SECONDS = 2.0
_DEATH_GRACE_SECONDS = 0.2
_IMPORT_GRACE_SECONDS = 5.0
_CHECK_SECONDS = 30.0

OutputSink = Callable[[int, str, str], None]


class NotEnoughResources(Exception):
    """The test cannot run here, through no fault of its own."""


class Pool:
    def __init__(self, job: Job, on_output: OutputSink, live: bool) -> None:
        self.job = job
        self.tests: list[str] = []
        #: Each rank's "ready" message.
        self.collected: dict[int, Message] = {}
        #: Each rank's collection errors.
        self.import_errors: dict[int, list[Message]] = {}
        self._on_output = on_output
        self._live = live
        self._shares_folder = False

    def await_start(self, seconds: float) -> None:
        """Wait until every rank has collected, and verify the world. Raises `LaunchError`."""
        deadline = limit = time.monotonic() + seconds
        ready: dict[Member, Message] = {}
        collected = 0
        while len(ready) < self.job.size:
            launcher_code = self.job.launcher_code
            events = self._events(deadline)
            for member, message in events:
                check_start(self.job, message)
                if message["event"] == "ended":
                    raise LaunchError(self._describe_early_death(message))
                if message["event"] == "import-error":
                    self.import_errors.setdefault(member.rank, []).append(message)
                elif message["event"] == "collected":
                    collected += 1
                elif message["event"] == "ready":
                    check_size(self.job, message["size"])
                    member.rank = message["rank"]
                    ready[member] = message
                # After an import error the others may be waiting, in a collective at import.
                in_doubt = self.import_errors and 0 < collected < self.job.size
                deadline = (
                    min(limit, time.monotonic() + _IMPORT_GRACE_SECONDS) if in_doubt else limit
                )
            if not events and launcher_code is not None:
                raise launcher_exited(self.job, launcher_code)
            if time.monotonic() >= deadline and len(ready) < self.job.size:
                raise LaunchError(self._describe_slow_start(seconds))
        self.collected = {member.rank: message for member, message in ready.items()}
        if sorted(self.collected) != list(range(self.job.size)):
            check_size(self.job, len(self.collected))
        self.job.ask_keepers(stack=False)  # they note MPI's shared memory, to clean up after it
        one_host = len({member.host for member in ready}) == 1
        self._shares_folder = one_host or all(each["sees_folder"] for each in ready.values())

    def died_while_idle(self) -> str | None:
        self._events(0)
        if any(member.end for member in self.job.members):
            return self._describe_deaths([member.rank for member in self.job.members])
        return None

    def begin(self, name: str, order: Message) -> None:
        self.tests.append(name)
        self.job.tell_ranks({"event": "run", "shared_folder": self._shares_folder, **order})

    def wait(self, timeout: float) -> Attempt:
        """Follow the test that has begun to its end, or until it is of no use to wait."""
        attempt = Attempt({rank: Record() for rank in range(self.job.size)}, timeout=timeout)
        started = time.monotonic()
        unfinished = self.job.size
        failures: dict[int, str] = {}
        grace = math.inf
        while unfinished and attempt.exit_request is None:
            deadline = min(started + (attempt.timeout or math.inf), grace)
            events = self._events(deadline)
            for member, message in events:
                self._note(attempt, member.rank, message)
                unfinished -= message["event"] == "done"
                if message["event"] == "ended":
                    grace = min(grace, time.monotonic() + _DEATH_GRACE_SECONDS)
                elif message["event"] == "reports" and message["failure"] and not attempt.dead:
                    failures[member.rank] = message["failure"]
                    grace = min(grace, time.monotonic() + GRACE_SECONDS)
                    if len(failures) == self.job.size and len(set(failures.values())) == 1:
                        grace = math.inf  # still in step, so teardown may take its time
            if len(attempt.dead) == self.job.size:
                break
            if time.monotonic() >= min(started + (attempt.timeout or math.inf), grace):
                break
        attempt.seconds = time.monotonic() - started
        if unfinished or attempt.dead:
            self._examine(attempt, "timeout" if grace == math.inf else "stranded")
        elif self._live:
            self.job.ask_keepers(stack=False)
            self._events(0)
        return attempt

    def is_in_step(self) -> bool:
        """For ranks that cannot be replaced: is no part of a collective left over?"""
        self.job.tell_ranks({"event": "check"})
        attempt = self.wait(_CHECK_SECONDS)
        return attempt.left_pool_clean() and not attempt.has("failed")

    def close(self, seconds: float, may_hang: bool = False) -> str | None:
        """Let the ranks exit, and say what went wrong if they did not do so cleanly."""
        self.job.tell_ranks({"event": "stop"})
        deadline = time.monotonic() + seconds
        running: list[Member] = self.job.members
        bad: list[int] = []
        try:
            while running and time.monotonic() < deadline:
                self._events(deadline)
                bad += [m.rank for m in running if m.end and not _is_clean_exit(m.end)]
                running = [member for member in running if member.end is None]
                if bad:
                    deadline = min(deadline, time.monotonic() + _DEATH_GRACE_SECONDS)
            if bad:
                return self._describe_deaths(bad)
            if running and not may_hang:
                self.job.ask_keepers(stack=True)
                stuck = {m.rank: m.status or {} for m in running}
                return (
                    f"The ranks hung at exit, and were killed after {format_duration(seconds)}.\n"
                    + describe_positions(stuck)
                )
            return None
        finally:
            self.job.kill(patience=0 if running or bad else 2.0)

    def _events(self, deadline: float) -> list[Event]:
        events = self.job.events(deadline)
        for member, message in events:
            if message["event"] == "output":
                self._on_output(member.rank, message["stream"], message["text"])
        return events

    def _note(self, attempt: Attempt, rank: int, message: Message) -> None:
        record = attempt.records[rank]
        match message["event"]:
            case "reports":
                record.reports += message["reports"]
            case "done":
                record.reports += message["reports"]
                record.done = message
            case "xfail":
                record.xfail = message
            case "limit":
                attempt.timeout = min(attempt.timeout or math.inf, message["seconds"])
            case "exit":
                attempt.exit_request = message
            case "ended":
                attempt.dead.append(rank)

    def _examine(self, attempt: Attempt, stop: Literal["stranded", "timeout"]) -> None:
        self.job.ask_keepers(stack=True)
        had_deaths = bool(attempt.dead)
        for member, message in self._events(0):
            self._note(attempt, member.rank, message)
        if not had_deaths:
            attempt.dead = []  # taking a stack can crash a running rank, which is not the cause
        attempt.stop = "exit" if attempt.exit_request else "death" if attempt.dead else stop
        for member in self.job.members:
            if attempt.records[member.rank].done is None:
                attempt.records[member.rank].status = member.end or member.status or {}
        if attempt.dead:
            attempt.deaths = self._describe_deaths(attempt.dead)
            own = {m.rank for m in self.job.members if m.end and died_by_itself(m.end)}
            attempt.dead = [rank for rank in attempt.dead if rank in own]

    def _describe_deaths(self, ranks: list[int]) -> str:
        ends = {member.rank: member.end for member in self.job.members if member.end}
        return describe_deaths({r: ends[r] for r in ranks if r in ends}, self.job.launcher_output())

    def _describe_early_death(self, first: Message) -> str:
        deadline = time.monotonic() + _DEATH_GRACE_SECONDS
        while time.monotonic() < deadline:
            self._events(deadline)
        members = sorted(self.job.members, key=lambda member: member.end is not first)
        return (
            "the ranks did not get as far as running tests.\n"
            + self._describe_deaths([member.rank for member in members])
            + "\nEach rank imports your conftest and test modules, and then starts MPI, under "
            f"`{self.job.launcher_command()}`. Check that it is your MPI library's own launcher."
        )

    def _describe_slow_start(self, seconds: float) -> str:
        self.job.ask_keepers(stack=True)
        statuses = {member.rank: member.status or {} for member in self.job.members}
        if self.import_errors:
            rank = min(self.import_errors)
            cause = (
                f"rank {rank} could not collect the tests, and others were left waiting for it.\n"
                f"{self.import_errors[rank][0]['text']}\n"
            )
        else:
            cause = (
                f"the ranks were not ready after {format_duration(seconds)}: {len(statuses)} of "
                f"{self.job.size} had started under `{self.job.launcher_command()}`. "
                "If they only need longer, raise --hpc-timeout."
                + quote_output("The launcher's output", self.job.launcher_output())
            )
        return f"{cause}\n{describe_positions(statuses)}".strip()


def check_start(job: Job, message: Message) -> None:
    """Raise for a keeper's message that shows the launch to be of no use."""
    if message["event"] == "refused":
        if message["skip"]:
            raise NotEnoughResources(message["reason"])
        raise LaunchError(f"a rank could not be started: {message['reason']}")
    if message["event"] == "hello" and message.get("place"):
        check_size(job, message["place"][1])


def check_size(job: Job, size: int | None) -> None:
    if size not in (None, job.size):
        raise LaunchError(
            f"`{job.launcher_command()}` started a world of {plural(size or 0, 'rank')}, not "
            f"{job.size}. The launcher must belong to the MPI library that mpi4py loads, and take "
            "the count from {n} in --hpc-launcher. srun needs --mpi=pmi2 for MPICH, and --mpi=pmix "
            "for Open MPI."
        )


def launcher_exited(job: Job, code: int) -> LaunchError:
    return LaunchError(
        f"`{job.launcher_command()}` {describe_exit(code)} before the ranks were ready. "
        "Check that it can start a program here, or name another with --hpc-launcher."
        + quote_output("The launcher's output", job.launcher_output())
    )


def _is_clean_exit(end: Message) -> bool:
    aborted = "MPI_Abort" in end.get("stack", "")
    return end["code"] == 0 and not aborted
