"""Runs one test's schedules one after another, and comes to one result.

The plain schedule runs twice, to see that the test repeats. The first pass then varies MPI's
choices and the deadlines of the code under test, and the second the test's own time limits as
well. A schedule that fails is stripped of the departures that it does not need, and run again.

The controller never waits for a rank, so the search is written as a generator: it yields each
schedule that it wants, and is resumed when the ranks have run it.
"""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Generator
from typing import TypeVar

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.races.backends.ranks.controller.choices import Steering
from pytest_hpcinvariants.races.backends.ranks.controller.judging import (
    RankJudgement,
    explain,
    judge,
)
from pytest_hpcinvariants.races.backends.ranks.controller.schedule import RankSchedule
from pytest_hpcinvariants.races.backends.ranks.controller.search import RankSearch
from pytest_hpcinvariants.races.backends.ranks.controller.story import RankError
from pytest_hpcinvariants.races.search.choices import Plan
from pytest_hpcinvariants.races.search.tokens import ReplayToken
from pytest_hpcinvariants.races.settings import MARKER_BUDGET, SUITE_BUDGET, RaceSettings
from pytest_hpcinvariants.wording import plural

_T = TypeVar("_T")
#: Yields the schedules to run, and gives a result in the end.
Runs = Generator[RankSchedule, None, _T]

_DETERMINISM_ADVICE = (
    "Each run must do the same under the same schedule. Look for state that outlives a run\n"
    "(a global, a cache, a wider-scoped fixture), a loop over a set of objects, a random\n"
    "generator with no seed, or real I/O."
)
_FAILS_LATER = "it passed at first, and then failed."
_MOST_SIMPLIFICATIONS = 20


@dataclasses.dataclass
class RankOutcome:
    """The figures of a search, and what it found."""

    schedules: int = 0
    injected: int = 0
    honest_timeouts: int = 0
    #: None for a search that a failure cut short, and for a replay.
    exhausted: bool | None = None
    finding: Finding | None = None
    #: The ranks' own exceptions are the result, as they would be without a search.
    is_ordinary: bool = False


@dataclasses.dataclass
class _Tried:
    schedule: RankSchedule
    judgement: RankJudgement


@dataclasses.dataclass
class RankExplorer:
    """Explores one test, with `search()` or `replay(plan)`, and leaves the result in `outcome`."""

    new_schedule: Callable[[Steering], RankSchedule]
    settings: RaceSettings
    #: Begins the test's replay tokens.
    test_id: str
    #: As under `--hpc-races`: the test has passed as usual, and its author asked for no search.
    is_unmarked: bool = False
    #: The rules that the test ignores.
    ignored: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.outcome = RankOutcome()
        self.keeps_random_state = False
        self._budget = SUITE_BUDGET if self.is_unmarked else MARKER_BUDGET
        self._had_choice = False

    def token(self, schedule: RankSchedule) -> ReplayToken:
        """The token of a schedule, as far as it has come."""
        departures, checksum = schedule.steering.plan
        return ReplayToken(self.test_id, Plan(departures, checksum ^ self.keeps_random_state))

    def replay(self, plan: Plan) -> Runs[None]:
        """Run one schedule. The first run in a process may have more to set up, so try again."""
        for self.keeps_random_state in (False, False, True):
            tried = yield from self._run(Steering(replay=plan))
            if self.token(tried.schedule).plan == plan or self._ends_search(tried):
                self._count(tried)
                return self._report(tried)
        message = (
            f"the token {ReplayToken(self.test_id, plan)} no longer fits the code: the test took "
            "other steps than when it was made.\nRun without --hpc-replay to search afresh."
        )
        self.outcome.finding = Finding("nondeterministic", message)
        return None

    def search(self) -> Runs[None]:
        """Run schedules until one fails, or they or the budget have run out."""
        plain = yield from self._run_plain()
        if plain is None:
            return
        settings = self.settings
        budget = settings.schedules or self._budget.schedules(plain.schedule.shared.steps)
        search = RankSearch(budget, settings.deadlines, settings.seed)
        search.learn(plain.schedule.steering)
        if plain.judgement.cause is not None:
            return (yield from self._blame_plain(plain, search))
        failed = yield from self._run_pass(search)
        exhausted, only_warns = search.exhausted, False
        if failed is None and settings.own_waits != "guard" and search.race_own_waits():
            only_warns = self.is_unmarked or (self._had_choice and settings.own_waits == "auto")
            failed, self._had_choice = (yield from self._run_pass(search)), True
            exhausted &= search.exhausted
        if failed is None:
            return (yield from self._conclude(exhausted))
        yield from self._confirm(failed)
        if only_warns and failed.schedule.clock.injected_own:
            self._soften()
        return None

    def _soften(self) -> None:
        """What needs the test's own time limits to run out turns no passing test red."""
        outcome, finding = self.outcome, self.outcome.finding
        if finding is None or outcome.is_ordinary:
            return
        if finding.rule in ("deadline-race", "deadlock"):
            message = "a deadlock: " * (finding.rule == "deadlock") + finding.message
            outcome.finding = Finding("deadline-race", message, "warning", finding.ranks)
        else:
            outcome.finding, outcome.exhausted = None, False

    def _conclude(self, is_exhausted: bool) -> Runs[None]:
        """Run the plain schedule last: its output is kept, and other checks judge what it did."""
        if not self._had_choice:
            message = (
                "nothing in this test can go more than one way: it has no wildcard, no poll, no "
                "standard send and no deadline.\nCollectives alone are not varied."
            )
            self.outcome.finding = Finding("nothing-checked", message)
        elif (last := (yield from self._run(Steering()))).judgement.cause is not None:
            self._report_nondeterministic(last, _FAILS_LATER)
        else:
            self.outcome.exhausted = is_exhausted

    def _run_plain(self) -> Runs[_Tried | None]:
        """Run the plain schedule until it has passed twice in the same way."""
        first = yield from self._run(Steering())
        if first.judgement.cause is not None and first.schedule.story.drew_random:
            self.keeps_random_state = True
            first = yield from self._run(Steering())
        self._count(first)
        if first.judgement.cause is not None:
            if self.is_unmarked and first.judgement.rule != "uncontrolled":
                return first
            self._report(first)
            return None
        for _ in range(2):  # The very first run may have filled a cache.
            again = yield from self._run(Steering())
            if again.judgement.cause is not None or not (how := _difference(first, again)):
                break
            first = again
        if again.judgement.cause is not None:
            how = _FAILS_LATER
        if how:
            self._report_nondeterministic(again, how)
        return None if how else again

    def _run_pass(self, search: RankSearch) -> Runs[_Tried | None]:
        """Gives the first schedule that fails."""
        started, budget = time.monotonic(), self._budget
        is_spent_though_busy = budget.timer()
        for runs, steering in enumerate(iter(search.next, None), 1):
            tried = yield from self._run(steering)
            self._count(tried)
            if tried.judgement.cause is not None:
                return tried
            search.learn(steering)
            for site in tried.schedule.endless_loops:
                search.give_up_on(site)
            is_enough = runs >= budget.fewest_schedules or is_spent_though_busy()
            is_late = time.monotonic() - started > budget.seconds
            if is_late and is_enough and not self.settings.schedules:
                break
        return None

    def _blame_plain(self, plain: _Tried, search: RankSearch) -> Runs[None]:
        """The test passed as usual. If another schedule passes too, the plain one is a race."""
        for steering in itertools.islice(iter(search.next, None), self._budget.fewest_schedules):
            tried = yield from self._run(steering)
            if tried.judgement.cause is None and not tried.schedule.clock.injected:
                again = yield from self._run(Steering())
                if again.judgement.rule == plain.judgement.rule:
                    self.outcome.finding = self._explain(again)
                    return
            search.learn(steering)
        self._report_nondeterministic(plain, "it passed as usual, and then failed.")

    def _confirm(self, failed: _Tried) -> Runs[None]:
        """Report the simplest form of a failure, if it happens again by its token alone."""
        if self._ends_search(failed):
            return self._report(failed)
        simplest = yield from self._simplify(failed)
        plain = yield from self._run(Steering())
        if plain.judgement.cause is not None:
            return self._report_nondeterministic(plain, _FAILS_LATER)
        again = yield from self._run(Steering(replay=simplest.schedule.steering.plan))
        if again.judgement.cause is None:
            return self._report_nondeterministic(simplest, "it failed once and then did not.")
        return self._report(again)

    def _simplify(self, failed: _Tried) -> Runs[_Tried]:
        """Leave out one departure after another, for as long as it fails in the same way."""
        departures = failed.schedule.steering.departures
        for needless in departures[:_MOST_SIMPLIFICATIONS] if len(departures) > 1 else []:
            kept = failed.schedule.steering.departures
            plan = {each.key: each.wanted or 0 for each in kept if each.key != needless.key}
            if 0 < len(plan) < len(kept):
                tried = yield from self._run(Steering(plan))
                if tried.judgement.rule == failed.judgement.rule:
                    failed = tried
        return failed

    def _run(self, steering: Steering) -> Runs[_Tried]:
        schedule = self.new_schedule(steering)
        yield schedule
        self._had_choice |= schedule.story.had_choice
        return _Tried(schedule, judge(schedule, self.ignored))

    def _count(self, tried: _Tried) -> None:
        self.outcome.schedules += 1
        self.outcome.injected += len(tried.schedule.clock.injected)
        self.outcome.honest_timeouts += tried.judgement.timed_out

    def _ends_search(self, tried: _Tried) -> bool:
        cause = tried.judgement.cause
        is_for_pytest = isinstance(cause, RankError) and cause.kind == "for pytest"
        return is_for_pytest or tried.judgement.rule == "uncontrolled"

    def _explain(self, tried: _Tried) -> Finding:
        assert tried.judgement.cause is not None
        return explain(tried.schedule, tried.judgement.cause, self.token(tried.schedule).advice())

    def _report(self, tried: _Tried) -> None:
        cause = tried.judgement.cause
        if cause is not None:
            self.outcome.finding = self._explain(tried)
            self.outcome.is_ordinary = isinstance(cause, RankError) and (
                cause.kind == "for pytest" or not tried.schedule.steering.departures
            )

    def _report_nondeterministic(self, tried: _Tried, how: str) -> None:
        if self._ends_search(tried):
            return self._report(tried)
        message = f"the test is not deterministic: under the same schedule {how}\n"
        if tried.judgement.cause is not None:
            failure = self._explain(tried).message.splitlines()[0].rstrip(":")
            message += f"That run failed: {failure}\n"
        self.outcome.finding = Finding("nondeterministic", message + _DETERMINISM_ADVICE)
        return None


def _difference(first: _Tried, second: _Tried) -> str | None:
    """Completes "under the same schedule ...", if the two runs differ."""
    for one, other in zip(first.schedule.ranks, second.schedule.ranks, strict=True):
        if one.checksum == other.checksum:
            continue
        runs = [
            [str(deed.row()) for deed in tried.schedule.story.deeds if deed.rank == one.number]
            for tried in (first, second)
        ]
        for before, (step, other_step) in enumerate(itertools.zip_longest(*runs)):
            if step != other_step:
                return (
                    f"two runs parted on rank {one.number}, after {plural(before, 'step')}:\n\n"
                    f"  one run:    {step or 'the end'}\n  the other:  {other_step or 'the end'}\n"
                )
        return f"two runs went different ways on rank {one.number}."
    return None
