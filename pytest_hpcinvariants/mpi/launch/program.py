"""Runs any program on ranks, and keeps each rank's output apart."""

from __future__ import annotations

import dataclasses
import math
import time

from pytest_hpcinvariants.mpi.channel import Message
from pytest_hpcinvariants.mpi.diagnosis import MAX_GROUPS, abort_codes, quote_output, shows_abort
from pytest_hpcinvariants.mpi.launch.job import Job
from pytest_hpcinvariants.mpi.launch.vendors import LaunchError
from pytest_hpcinvariants.plugins.mpi.controller.pool import (
    GRACE_SECONDS,
    check_start,
    launcher_exited,
)
from pytest_hpcinvariants.units import format_duration
from pytest_hpcinvariants.wording import format_ranks

MAX_OUTPUT_CHARACTERS = 64 * 2**20
_KILLED = -9
_MORE_TIME = "If it only needs longer, give timeout= or --hpc-timeout."
_AFTER_EXCEPTION = (
    "A Python rank that raises waits for the others at exit. `python -m mpi4py SCRIPT` ends them "
    "all at once."
)


class ProgramError(Exception):
    """The program had to be stopped."""


@dataclasses.dataclass(frozen=True)
class CompletedProgram:
    """`returncode` is 0 only if every rank exited with 0; a signal is negative."""

    returncode: int
    stdout: list[str]
    stderr: list[str]


def run_program(job: Job, timeout: float) -> CompletedProgram:
    output: dict[str, list[list[str]]] = {
        stream: [[] for _ in range(job.size)] for stream in ("stdout", "stderr")
    }
    ends: dict[int, Message] = {}
    characters = 0
    deadline = time.monotonic() + (timeout or math.inf)
    grace = math.inf
    try:
        while len(ends) < job.size and time.monotonic() < min(deadline, grace):
            launcher_code = job.launcher_code
            events = job.events(min(deadline, grace))
            for member, message in events:
                check_start(job, message)
                if (
                    message["event"] == "hello"
                    and message.get("place", True) is None
                    and job.size > 1
                ):
                    raise LaunchError(
                        f"`{job.launcher_command()}` does not tell its processes their ranks, so "
                        "it is no MPI launcher that we know. Correct --hpc-launcher."
                    )
                if message["event"] == "output":
                    output[message["stream"]][member.rank].append(message["text"])
                    characters += len(message["text"])
                elif message["event"] == "ended":
                    ends[member.rank] = message
                    if message["code"] != 0:
                        grace = min(grace, time.monotonic() + GRACE_SECONDS)
            if characters > MAX_OUTPUT_CHARACTERS:
                raise ProgramError(
                    f"printed more than the limit of {MAX_OUTPUT_CHARACTERS >> 20} MiB. "
                    "Have it write to a file instead."
                )
            if not events and launcher_code is not None and not job.members:
                raise launcher_exited(job, launcher_code)
            if launcher_code is not None:
                grace = min(grace, time.monotonic() + GRACE_SECONDS)
    finally:
        job.kill(patience=2.0 if len(ends) == job.size else 0)

    stdout, stderr = (["".join(chunks) for chunks in by_rank] for by_rank in output.values())
    running = [rank for rank in range(job.size) if rank not in ends]
    if running and grace == math.inf:
        last = (quote_output(f"Last output of rank {r}", stdout[r] + stderr[r]) for r in running)
        raised = any("Traceback (most recent call last)" in stderr[rank] for rank in running)
        raise ProgramError(
            f"timed out after {format_duration(timeout)}, with {format_ranks(running)} still "
            f"running. {_AFTER_EXCEPTION if raised else _MORE_TIME}"
            + "".join([text for text in last if text][:MAX_GROUPS])
        )
    # MPICH's ranks outlive an abort for a moment, and then die of something else.
    own = [code for text in stderr for code in abort_codes(text) if code]
    own += [end["code"] for end in ends.values() if end["code"] and not end["by_launcher"]]
    cut_short = bool(running) or any(end["by_launcher"] for end in ends.values())
    cut_short = cut_short or any(map(shows_abort, stderr))
    returncode = own[0] if own else job.launcher_code or (_KILLED if cut_short else 0)
    return CompletedProgram(returncode, stdout, stderr)
