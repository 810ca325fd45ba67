"""Blocking calls as polling loops, from which a rank can find that it is in a deadlock.

A small standard send is *held*: made synchronous, so that buffering hides nothing. When held
sends are part of a deadlock they are let go, and what becomes of each message decides the
finding. If it is received after all, the program needed the buffering. If not, it is just an
unreceived message.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from pytest_hpcinvariants.findings import Finding, is_ignored
from pytest_hpcinvariants.sanitizer.peers.channel import sends_are_done
from pytest_hpcinvariants.sanitizer.peers.stalls import StallBoard, Stalls, other_threads_are_idle
from pytest_hpcinvariants.sanitizer.rules import deadlock
from pytest_hpcinvariants.sanitizer.state.operations import Operation
from pytest_hpcinvariants.sanitizer.state.records import Blocked, Call, Need, Stall

if TYPE_CHECKING:
    from pytest_hpcinvariants.sanitizer.session import Session

#: A held send is let go after this long, since its receiver may be where we cannot see it.
PATIENCE_SECONDS = 3.0
_TIMES_PATIENT = 3
_SPIN_SECONDS = 1e-4
_QUIET_SECONDS = 0.05
_TICK_SECONDS = 0.01
_IDLE_FACTOR = 4
_NAP_SECONDS = 1e-4
_POLLS_A_NAP = 16
_MAX_UNRECEIVED_SHOWN = 3

# Bound now: tests replace them.
_now, _sleep = time.monotonic, time.sleep

Needs = Callable[[], Iterable[Need | None]]


@dataclasses.dataclass
class _Wait:
    call: Call | None
    needs: Needs
    needs_all: bool
    has_polled: bool = False
    deadlock: Finding | None = None


class Waiting:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._board = StallBoard(session.channel, deadlock.stuck_among, self._on_deadlock)
        self._waits: dict[int, _Wait] = {}
        self._patience_left = _TIMES_PATIENT
        self._awaits_released = False
        #: A deadlock has ended a call of this rank, and left some rank's meeting half done.
        self.owes_meeting = False
        #: By sender and serial: messages let go in a deadlock, and the finding if they caused it.
        self.released: dict[tuple[int, int], Finding | None] = {}

    def holds_sends(self) -> bool:
        # Or a loop of unreceived messages would be found to be a deadlock again and again.
        self._awaits_released = self._awaits_released and not sends_are_done()
        is_on = self._patience_left > 0 and not (self._awaits_released or is_ignored("deadlock"))
        return is_on and self._session.owner is None and not self._session.has_failed

    def until(
        self,
        call: Call | None,
        poll: Callable[[], object],
        needs: Needs,
        needs_all: bool = True,
        operations: Sequence[Operation] = (),
    ) -> None:
        """Poll, with the lock held, until the answer is true. With no call, the test is over.

        A need of None is one that we cannot judge.
        """
        lock, start = self._session.lock, _now()
        while (waited := _now() - start) < _QUIET_SECONDS:
            with lock:
                if poll():
                    return
            if waited > _SPIN_SECONDS:
                os.sched_yield()  # ranks often outnumber cores
        wait = _Wait(call, needs, needs_all)
        with lock:
            self._waits[threading.get_ident()] = wait
        try:
            self._wait_long(wait, poll, operations)
        finally:
            with lock:
                self._waits.pop(threading.get_ident(), None)
                if call is not None and not self._session.is_closed:
                    self._board.publish(None)
                    self._session.channel.drain()  # a verdict may be what ended the wait

    def _wait_long(
        self, wait: _Wait, poll: Callable[[], object], operations: Sequence[Operation]
    ) -> None:
        session = self._session
        next_tick, give_up = _now(), _now() + PATIENCE_SECONDS
        for polls in itertools.count(1):
            with session.lock:
                session.found(wait.deadlock)
                if wait.deadlock is None and poll():
                    return
                if (now := _now()) >= next_tick and not session.is_closed:
                    if now > give_up and any(each.is_held for each in operations):
                        self._patience_left -= 1
                        for operation in operations:
                            operation.let_go()
                    self._tick(wait)
                    # With thousands of requests a tick is slow, and must not crowd out progress.
                    next_tick = now + max(_TICK_SECONDS, _IDLE_FACTOR * (_now() - now))
            if session.findings and wait.call is not None and not session.is_closed:
                session.raise_findings()
            if polls % _POLLS_A_NAP == 0:
                _sleep(_NAP_SECONDS)

    def _tick(self, wait: _Wait) -> None:
        session = self._session
        session.channel.drain()
        session.judge_meetings()
        wait.has_polled = True
        # Only when each thread has just seen for itself that it is still blocked.
        if all(each.has_polled for each in self._waits.values()):
            for each in self._waits.values():
                each.has_polled = False
            self._board.step(self._stall())

    def _stall(self) -> Stall | None:
        session = self._session
        if session.has_failed or is_ignored("deadlock") or not other_threads_are_idle(self._waits):
            return None
        blocked = []
        for wait in self._waits.values():
            if wait.call is not None:
                needs = list(wait.needs())
                known = tuple(filter(None, needs))
                if wait.deadlock or not known or (None in needs and not wait.needs_all):
                    return None
                blocked.append(Blocked(wait.call, known, wait.needs_all))
        pending = list(filter(None, map(Operation.need, session.in_flight.operations)))
        sends = [need.envelope for need in pending if need.kind == "send"]
        return Stall(
            tuple(blocked),
            frozenset([*sends, *((key, peer, None) for key, peer, _ in sends)]),
            frozenset(need.envelope for need in pending if need.kind == "receive"),
            dict(session.meetings.entered),
            tuple(itertools.islice(session.matcher.unpaired(), _MAX_UNRECEIVED_SHOWN)),
            session.calls_made,
        )

    def _on_deadlock(self, stuck: Stalls) -> None:
        session, finding = self._session, deadlock.deadlock(stuck)
        if held := deadlock.held_sends(stuck):
            self._awaits_released = True
            self.released |= {
                send: finding if on_cycle else None for send, on_cycle in held.items()
            }
            for operation in session.in_flight.operations:
                operation.let_go()
        elif stuck[session.rank].calls_made == session.calls_made:
            for wait in self._waits.values():
                if wait.call is not None:
                    wait.deadlock = finding
                    self.owes_meeting |= deadlock.has_collective(stuck)
