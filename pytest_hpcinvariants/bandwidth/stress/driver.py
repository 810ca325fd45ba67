"""Runs one workload on a fresh model, and stops a model that would not stop by itself."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any

import simpy

from pytest_hpcinvariants.bandwidth.ceiling import Ceiling
from pytest_hpcinvariants.bandwidth.transfers import Transfers
from pytest_hpcinvariants.frames import user_location
from pytest_hpcinvariants.units import format_duration
from pytest_hpcinvariants.wording import plural

Model = Callable[[simpy.Environment], Callable[[int], Any]]
#: The arrival time and the size of each transfer.
Workload = list[tuple[float, int]]

MAX_EVENTS = 200_000
_EVENTS_A_ROUND = 20_000
_SPIN_CPU_SECONDS = 5.0
# A transfer is lost once it has taken this many times what the ceiling needs, plus a second.
_PATIENCE = 100


class _Interrupted(BaseException):
    """Ends a loop that never yields. A model's `except Exception` does not catch it."""


class _MisuseError(TypeError):
    """The model does not have the shape that `stress` needs."""


@dataclasses.dataclass
class Run:
    """What a model did with one workload."""

    finished: Transfers
    events: int
    #: Why the model is broken, whatever its speed.
    problem: str | None = None
    error: Exception | None = None
    #: It took seconds of CPU time, so it is too dear to repeat.
    interrupted: bool = False


def drive(model: Model, workload: Workload, ceiling: Ceiling) -> Run:
    """Run until all transfers end, the model proves broken, or `MAX_EVENTS` have passed."""
    return _Driver(workload, ceiling).run(model)


class _Driver:
    def __init__(self, workload: Workload, ceiling: Ceiling) -> None:
        self._workload = workload
        self._ceiling = ceiling
        self._env = simpy.Environment()
        self._ends: dict[int, float] = {}
        self._events = 0
        self._events_at_alarm = -1
        self._looping_at: str | None = None

    def run(self, model: Model) -> Run:
        problem = error = None
        with contextlib.suppress(_Interrupted), _cpu_alarm(self._on_alarm):
            submit = model(self._env)
            if not callable(submit):
                raise TypeError(f"model(env) must return a function submit(nbytes), not {submit!r}")
            for index in range(len(self._workload)):
                self._env.process(self._client(index, submit))
            try:
                problem = self._step_to_the_end()
            except _MisuseError as misuse:
                raise TypeError(*misuse.args) from None
            except Exception as raised:
                error = _original(raised)
                problem = f"the model raised {error!r} at {format_duration(self._env.now)}"
        if self._looping_at:
            problem = (
                f"the model spins: it used {_SPIN_CPU_SECONDS:g} s of CPU time without yielding, "
                f"and was stopped at {self._looping_at}"
            )
        done = sorted(self._ends)
        finished = Transfers(
            [self._workload[i][0] for i in done],
            [self._ends[i] for i in done],
            [self._workload[i][1] for i in done],
        )
        return Run(finished, self._events, problem, error, bool(self._looping_at))

    def _client(self, index: int, submit: Callable[[int], Any]) -> Generator[Any, Any, None]:
        arrival, nbytes = self._workload[index]
        yield self._env.timeout(arrival)
        pending = submit(nbytes)
        if isinstance(pending, Generator):
            yield from pending
        elif not isinstance(pending, simpy.Event):
            raise _MisuseError(
                f"submit(nbytes) must return a simpy event or a generator, not {pending!r}"
            )
        elif pending.env is not self._env:
            raise _MisuseError(
                "submit(nbytes) returned an event of another simpy environment: "
                "build a new device on the env that model(env) is given"
            )
        else:
            yield pending
        # A timeout of infinity is simpy's way to say never.
        if self._env.now < math.inf:
            self._ends[index] = self._env.now

    def _step_to_the_end(self) -> str | None:
        env, count = self._env, len(self._workload)
        stuck_events = 0
        while stuck_events or self._events < MAX_EVENTS:
            time_before, ends_before = env.now, len(self._ends)
            for _ in range(_EVENTS_A_ROUND):
                # Some models never go idle, so do not wait for that.
                if len(self._ends) == count:
                    return None
                if env.peek() == math.inf:
                    return self._lost(f"it has no event left after {format_duration(env.now)}")
                env.step()
                self._events += 1

            least_move = _EVENTS_A_ROUND * min(0.5 / self._ceiling.limit, 1e-9)
            stuck = len(self._ends) == ends_before and env.now - time_before < least_move
            stuck_events = stuck_events + _EVENTS_A_ROUND if stuck else 0
            # A correct model may wake every transfer at each arrival, all in one instant.
            if stuck_events > 4 * count**2:
                return (
                    f"the model spins: {stuck_events:,} events passed with the clock stuck at "
                    f"{format_duration(env.now)} and {self._unfinished()}. A common cause is a "
                    "remainder of bytes too small to move a float clock"
                )

        ceiling = self._ceiling
        needed = sum(ceiling.latency + nbytes / ceiling.limit for _, nbytes in self._workload)
        if env.now > max(arrival for arrival, _ in self._workload) + _PATIENCE * needed + 1:
            return self._lost(
                f"its clock has reached {format_duration(env.now)}, "
                f"and the ceiling needs only {format_duration(needed)}"
            )
        return None

    def _lost(self, evidence: str) -> str | None:
        if len(self._ends) == len(self._workload):
            return None
        return f"the model never completes, with {self._unfinished()}: {evidence}"

    def _unfinished(self) -> str:
        count = len(self._workload)
        return f"{count - len(self._ends):,} of {plural(count, 'transfer')} unfinished"

    def _on_alarm(self, signal_number: int, frame: FrameType | None) -> None:
        if self._events == self._events_at_alarm:
            self._looping_at = user_location()
            raise _Interrupted
        self._events_at_alarm = self._events


@contextlib.contextmanager
def _cpu_alarm(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """CPU time, so that neither a busy machine nor a debugger's prompt sets it off."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python delivers signals to the main thread alone.
        return
    old_handler = signal.signal(signal.SIGVTALRM, handler)
    old_timer = signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, _SPIN_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *old_timer)
        signal.signal(signal.SIGVTALRM, old_handler)


def _original(error: Exception) -> Exception:
    """simpy raises a copy at each process that an error passes; the first has the traceback."""
    while type(error.__cause__) is type(error):
        assert isinstance(error.__cause__, Exception)
        error = error.__cause__
    return error
