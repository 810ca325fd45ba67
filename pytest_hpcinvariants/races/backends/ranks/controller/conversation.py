"""Talks to the ranks for the length of one test: starts each schedule, and gives the result.

The rank runner calls `hear` with whatever a rank says. Nothing here blocks, and nothing has a
timer: ranks that wait send an `IdleStep` now and then, which is how a stuck rank is noticed.
"""

from __future__ import annotations

import dataclasses
import math
import time
from typing import Any, Protocol

from pytest_hpcinvariants.findings import Finding, finding_to_json
from pytest_hpcinvariants.races.backends.ranks import protocol
from pytest_hpcinvariants.races.backends.ranks.controller.choices import Steering
from pytest_hpcinvariants.races.backends.ranks.controller.explorer import RankExplorer
from pytest_hpcinvariants.races.backends.ranks.controller.judging import describe_departures
from pytest_hpcinvariants.races.backends.ranks.controller.schedule import RankSchedule
from pytest_hpcinvariants.races.search.choices import Plan
from pytest_hpcinvariants.races.settings import RaceSettings
from pytest_hpcinvariants.units import format_duration
from pytest_hpcinvariants.wording import format_ranks

#: The seconds for which a rank may make no call, while others wait for it.
_PATIENCE = 15.0
_UNMARKED_PATIENCE = 2.0

_SILENCE_ADVICE = (
    "MPI calls from compiled code, and waits for threads, files or processes, are not controlled.\n"
    "The other end of such a call or wait may be held up by the search."
)
#: Under `--hpc-races`, these only mean that the test is not searched.
_NO_FAULT = ("uncontrolled", "nondeterministic", "nothing-checked")


class RankLine(Protocol):
    """What the rank runner offers for talking to the ranks."""

    @property
    def size(self) -> int: ...
    def tell(self, rank: int, data: Any) -> None: ...
    def restart_timeout(self) -> None: ...
    def positions(self) -> str: ...


@dataclasses.dataclass
class RaceConversation:
    """The controller's side of one raced test."""

    ranks: RankLine
    settings: RaceSettings
    test_id: str
    replay: Plan | None = None
    is_unmarked: bool = False
    #: The rules that the test ignores.
    ignored: frozenset[str] = frozenset()
    #: The test's time limit, in seconds.
    timeout: float = math.inf

    def __post_init__(self) -> None:
        self._explorer = explorer = RankExplorer(
            self._new_schedule, self.settings, self.test_id, self.is_unmarked, self.ignored
        )
        self._runs = explorer.search() if self.replay is None else explorer.replay(self.replay)
        self._schedule: RankSchedule | None = None
        self._openings: dict[int, protocol.Step] = {}
        self._starts = [-(-clock() // 10**9) * 10**9 for clock in (time.time_ns, time.monotonic_ns)]
        self._last_heard = time.monotonic()
        self._is_hurried = self._is_over = False
        # A rank that is stuck in the very first run is better explained by us than by a timeout.
        self._patience = min(_PATIENCE, 0.75 * self.timeout)

    def hear(self, rank: int, data: Any) -> None:
        """Take a list of steps from a rank."""
        steps, schedule = [protocol.decode_step(each) for each in data], self._schedule
        if self._is_over:
            return None
        if isinstance(steps[0], protocol.IdleStep):
            return self._mind_silence()
        self._last_heard = time.monotonic()
        if schedule is None:
            return self._open(rank, steps[0])
        schedule.hear(rank, steps)
        if schedule.is_over:
            self._patience = self._patience if self.is_unmarked else _PATIENCE
            self._start_next()
        return None

    def explain(self) -> str | None:
        """For the report of a rank that crashed or hung: the schedule in which it did."""
        schedule = self._schedule
        if schedule is None or self._is_over:
            return None
        heading = f"The race search was running the test {describe_departures(schedule)}"
        timeline = schedule.story.draw()
        story = [f"{heading}:", timeline] if timeline else [f"{heading}."]
        return "\n\n".join([*story, self._explorer.token(schedule).advice()])

    def _open(self, rank: int, step: protocol.Step) -> None:
        """Begin when all ranks are ready, unless the run as usual has shown that we cannot."""
        self._openings[rank] = step
        if len(self._openings) < self.ranks.size:
            return None
        census = {
            r: s for r, s in sorted(self._openings.items()) if isinstance(s, protocol.CensusStep)
        }
        if not census:
            return self._start_next()
        passed = [rank for rank, each in census.items() if each.has_passed]
        if len(passed) < len(census):
            orders = {rank: protocol.ResultOrder() for rank in passed}
            if 0 in orders:  # Otherwise rank 0 has counted it by itself.
                orders[0].not_searched = "did not pass", ""
            return self._tell_result(orders)
        reasons = [f"rank {rank} {each.refusal}" for rank, each in census.items() if each.refusal]
        balances = [each.balance for each in census.values() if each.balance is not None]
        if len(balances) == len(census) and sum(balances) != 0:
            reasons.append("a message has only one end in the test's Python code")
        if reasons:
            return self._conclude(Finding("uncontrolled", reasons[0]))
        self._patience = _UNMARKED_PATIENCE + 2 * max(each.seconds for each in census.values())
        return self._start_next()

    def _new_schedule(self, steering: Steering) -> RankSchedule:
        return RankSchedule(self.ranks.size, steering, self.settings.deadlines, self._tell)

    def _start_next(self) -> None:
        if self._is_hurried:
            return self._conclude(
                Finding("uncontrolled", "a rank waited outside the search's control")
            )
        schedule = next(self._runs, None)
        self.ranks.restart_timeout()
        if schedule is None:
            return self._conclude(self._explorer.outcome.finding)
        self._schedule = schedule
        buffers, keeps = schedule.steering.buffers_sends, self._explorer.keeps_random_state
        for rank in range(self.ranks.size):
            self._tell(rank, protocol.BeginOrder(buffers, keeps, *self._starts))
        return None

    def _mind_silence(self) -> None:
        schedule = self._schedule
        is_patient = time.monotonic() - self._last_heard < self._patience and not self._is_hurried
        if schedule is None or is_patient:
            return
        if self.is_unmarked:
            # The test must still pass, so get this run over with, in whatever order.
            self._is_hurried = True
            schedule.go_on(despite_running=True)
        else:
            finding = self._silence(schedule)
            schedule.stop_ranks()
            self._conclude(finding)

    def _silence(self, schedule: RankSchedule) -> Finding:
        """It is raised by a rank that still listens. The runner then ends the others."""
        story = schedule.story
        is_halted = story.standstill is not None
        silent = schedule.unfinished if is_halted else {rank.number for rank in schedule.running}
        causes = [f"Before that, rank {e.deed.rank} raised {e.text}" for e in story.errors[:1]]
        if story.standstill is not None:
            causes.append(f"The schedule had been ended, because {story.standstill.reason}.")
        parts = [
            f"{format_ranks(silent)} made no call that the search controls for "
            f"{format_duration(self._patience)}, while others waited:",
            self.ranks.positions(),
            *(causes or [_SILENCE_ADVICE]),
            self.explain(),
        ]
        listening = [rank for rank in range(self.ranks.size) if rank not in silent]
        return Finding("uncontrolled", "\n\n".join(filter(None, parts)), ranks=tuple(listening[:1]))

    def _conclude(self, finding: Finding | None) -> None:
        outcome = self._explorer.outcome
        orders = {rank: protocol.ResultOrder() for rank in range(self.ranks.size)}
        speaker = orders[finding.ranks[0] if finding and finding.ranks else 0]
        if self.is_unmarked and finding and (finding.rule in _NO_FAULT or outcome.is_ordinary):
            rule = "nondeterministic" if outcome.is_ordinary else finding.rule
            detail = finding.message.splitlines()[0].rstrip(":") * (rule != "nothing-checked")
            speaker.not_searched = rule, detail
            return self._tell_result(orders)
        names = ("schedules", "injected", "honest_timeouts", "exhausted")
        speaker.figures = {name: getattr(outcome, name) for name in names}
        speaker.finding = finding_to_json(finding) if finding else None
        for order in orders.values():
            order.raises_own = outcome.is_ordinary
        return self._tell_result(orders)

    def _tell_result(self, orders: dict[int, protocol.ResultOrder]) -> None:
        self._is_over = True
        for rank, order in orders.items():
            self._tell(rank, order)

    def _tell(self, rank: int, order: protocol.Order) -> None:
        self.ranks.tell(rank, protocol.encode(order))
