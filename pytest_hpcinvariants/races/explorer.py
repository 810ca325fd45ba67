"""Runs a test under one schedule after another."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.races.backends import asyncio_loops, clocks, locks, simpy_events, threads
from pytest_hpcinvariants.races.judging import Allowed, Judgement, ScheduleFailure, explain, judge
from pytest_hpcinvariants.races.runtime import affinity
from pytest_hpcinvariants.races.runtime.interruptions import Interruptions
from pytest_hpcinvariants.races.runtime.origins import Sources
from pytest_hpcinvariants.races.runtime.patching import Patches
from pytest_hpcinvariants.races.runtime.record import RaisedError, ScheduleRecord
from pytest_hpcinvariants.races.runtime.scheduler import (
    ScheduleOver,
    Scheduler,
    real_is_alive,
    real_join,
)
from pytest_hpcinvariants.races.runtime.watchdog import Watchdog
from pytest_hpcinvariants.races.search.choices import Choices, Plan, ScheduleSearch
from pytest_hpcinvariants.races.search.tokens import ReplayToken
from pytest_hpcinvariants.wording import plural

# The default budget: so many schedules, or fewer if they are long, or slow for another reason.
_MOST_SCHEDULES = 3_000
_FEWEST_SCHEDULES = 50
_STEPS_IN_ALL = 150_000
_MOST_SECONDS = 60
_OUTSIDER_GRACE = 0.5

_DETERMINISM_ADVICE = (
    "Each run must do the same under the same schedule. Look for state that outlives a run\n"
    "(a global, a cache, a wider-scoped fixture), unseeded random numbers, or real I/O."
)


@dataclasses.dataclass(frozen=True)
class RaceSettings:
    """The marker's keywords."""

    schedules: int | None = None
    preemptions: int = 2
    deadlines: int = 2
    allow: Allowed = (TimeoutError, asyncio.TimeoutError, concurrent.futures.TimeoutError)
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("schedules", 1), ("preemptions", 0), ("deadlines", 0), ("seed", 0)):
            value = getattr(self, name)
            if (type(value) is not int or value < least) and (name, value) != ("schedules", None):
                raise ValueError(f"{name}={value!r} must be a whole number, {least} or more")
        given: object = self.allow
        allow = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
        if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in allow):
            raise ValueError(f"allow={given!r} must be an exception class, or a tuple of them")
        object.__setattr__(self, "allow", allow)


@dataclasses.dataclass
class SearchOutcome:
    schedules: int = 0
    injected: int = 0
    honest_timeouts: int = 0
    #: None for a search that a failure cut short, and for a replay.
    exhausted: bool | None = None
    failure: ScheduleFailure | None = None


@dataclasses.dataclass
class Explorer:
    """Explores one test. Each of its `stages` runs in every schedule, even after a failure."""

    stages: Sequence[Callable[[], None]]
    is_test_file: Callable[[str], bool]
    settings: RaceSettings = RaceSettings()
    #: Begins the test's replay tokens.
    test_id: str = "0" * 8
    #: Whether an exception is to be passed on as it is, such as a skip.
    ends_search: Callable[[BaseException], bool] = lambda error: False

    def __post_init__(self) -> None:
        self.outcome = SearchOutcome()
        self._sources = Sources(self.is_test_file)
        self._watchdog = Watchdog()
        self._interruptions = Interruptions(self._sources, self._end_schedule)

    def search(self) -> None:
        with self._in_control() as patches:
            self.outcome.failure = self._search(patches)

    def replay(self, plan: Plan) -> None:
        with self._in_control():
            record, judgement = self._run(Choices(plan))
        if not record.choices.followed_plan:
            message = (
                f"the token {ReplayToken(self.test_id, plan)} no longer fits the code: the test "
                "took other steps than when it was made.\n"
                "Run without --hpc-replay to search afresh."
            )
            self.outcome.failure = ScheduleFailure(Finding("nondeterministic", message))
        elif judgement.cause is not None:
            self.outcome.failure = self._explain(record, judgement)

    def _search(self, patches: Patches) -> ScheduleFailure | None:
        settings, outcome, started = self.settings, self.outcome, time.monotonic()
        first, judgement = self._run(Choices(Plan()))
        if judgement.cause is not None:
            return self._explain(first, judgement)
        # This run only checks the first, and is no new schedule.
        again, judgement = self._run(Choices(Plan()), counted=False)
        if judgement.cause is not None or again.choices.checksum != first.choices.checksum:
            return self._nondeterministic(again, judgement, _first_difference(first, again))
        # Only now: a library that the first run imports may size its own threads by the affinity.
        affinity.pin(patches)
        affordable = max(_FEWEST_SCHEDULES, int(_STEPS_IN_ALL / (first.steps + 1)))
        budget = settings.schedules or min(_MOST_SCHEDULES, affordable)
        search = ScheduleSearch(budget, settings.preemptions, settings.deadlines, settings.seed)
        search.learn(first.choices)
        reached = first.clock.reached_deadline
        while choices := search.next():
            record, judgement = self._run(choices)
            if not choices.followed_plan:
                return self._nondeterministic(record, judgement, "it took other steps than before.")
            if judgement.cause is not None:
                return self._confirm(record, judgement)
            search.learn(choices)
            reached |= record.clock.reached_deadline
            if settings.schedules is None and time.monotonic() - started > _MOST_SECONDS:
                break
        outcome.exhausted = search.exhausted
        return _nothing_checked(outcome, reached)

    def _confirm(self, record: ScheduleRecord, judgement: Judgement) -> ScheduleFailure:
        """Blame the schedule only if it fails again."""
        if not isinstance(judgement.cause, RaisedError):
            return self._explain(record, judgement)
        again, second = self._run(Choices(record.choices.taken), counted=False)
        if second.cause is None or not again.choices.followed_plan:
            return self._nondeterministic(record, judgement, "it failed once and then did not.")
        return self._explain(again, second)

    def _explain(self, record: ScheduleRecord, judgement: Judgement) -> ScheduleFailure:
        assert judgement.cause is not None
        replay = ReplayToken(self.test_id, record.choices.taken).advice()
        return explain(record, judgement.cause, self.settings.allow, replay)

    def _nondeterministic(
        self, record: ScheduleRecord, judgement: Judgement, how: str
    ) -> ScheduleFailure:
        if record.halt is not None and record.halt.rule == "uncontrolled":
            return self._explain(record, judgement)
        message = f"the test is not deterministic: under the same schedule {how}\n"
        failure = (
            explain(record, judgement.cause, self.settings.allow, "") if judgement.cause else None
        )
        if failure is not None:
            message += f"That run failed: {failure.finding.message.splitlines()[0].rstrip(':')}\n"
        finding = Finding("nondeterministic", message + _DETERMINISM_ADVICE)
        return ScheduleFailure(finding, traceback=failure.traceback if failure else None)

    @contextlib.contextmanager
    def _in_control(self) -> Iterator[Patches]:
        with self._interruptions.deferring(), self._watchdog.watching(), Patches() as patches:
            for back_end in (threads, asyncio_loops, simpy_events):
                back_end.install(patches)
            patches.swap_everywhere(clocks.swaps() + locks.swaps())
            locks.install(patches)
            yield patches

    def _end_schedule(self) -> None:
        if self._watchdog.scheduler is not None:
            self._watchdog.scheduler.end_at_next_step()

    def _run(self, choices: Choices, counted: bool = True) -> tuple[ScheduleRecord, Judgement]:
        record = ScheduleRecord(choices, self._sources)
        scheduler = self._watchdog.scheduler = Scheduler(record)
        # A collection would run finalizers, which may take locks, at no fixed point.
        collects = gc.isenabled()
        gc.disable()
        try:
            contextvars.copy_context().run(self._run_stages, scheduler)
        finally:
            self._watchdog.scheduler = None
            if collects:
                gc.enable()
        self._interruptions.raise_pending()
        if scheduler.interruption is not None:
            raise scheduler.interruption
        for raised in record.errors:
            if self.ends_search(raised.error):
                raise raised.error
        judgement = judge(record, self.settings.allow)
        if scheduler.intrusion is not None:
            record.close(scheduler.intrusion)
            record.halt = judgement.cause = scheduler.intrusion
        if counted:
            self.outcome.schedules += 1
            self.outcome.injected += len(record.clock.injected)
            self.outcome.honest_timeouts += judgement.timed_out and judgement.cause is None
        return record, judgement

    def _run_stages(self, scheduler: Scheduler) -> None:
        main, record = scheduler.main, scheduler.record
        scheduler.enter(main)
        try:
            for stage in (*self.stages, scheduler.wait_for_threads):
                try:
                    stage()
                except ScheduleOver:
                    pass
                except BaseException as error:
                    if isinstance(error, KeyboardInterrupt) or self.ends_search(error):
                        scheduler.interrupt(error)
                    record.end(error, main.name, main.origin)
                    scheduler.shorten()
        finally:
            scheduler.unwind_others()
            scheduler.leave(main)
        if scheduler.outsiders and not self.outcome.schedules and (record.halt or record.errors):
            # The virtual clock has outrun any real thread that the test was waiting for.
            end = time.monotonic() + _OUTSIDER_GRACE
            while scheduler.intrusion is None and time.monotonic() < end:
                time.sleep(0.01)
        for controlled in scheduler.by_thread.values():
            if not controlled.finished and record.halt is not None:
                real_join(controlled.thread, _OUTSIDER_GRACE)  # A teardown may have freed it.
            if real_is_alive(controlled.thread) and not controlled.finished:
                threads.forget(controlled.thread)
                scheduler.report_leftover(controlled)


def _first_difference(first: ScheduleRecord, second: ScheduleRecord) -> str:
    def step(record: ScheduleRecord, index: int) -> str:
        return (
            f"{record.rows[index].who}: {record.rows[index]}"
            if index < len(record.rows)
            else "the end"
        )

    steps = [[(row.origin, row.action.split()[0]) for row in r.rows] for r in (first, second)]
    for index, (one, other) in enumerate(itertools.zip_longest(*steps)):
        if one != other:
            return (
                f"two runs parted at step {index + 1}:\n\n"
                f"  first run:   {step(first, index)}\n  second run:  {step(second, index)}\n"
            )
    return "two runs went different ways."


def _nothing_checked(outcome: SearchOutcome, reached: bool) -> ScheduleFailure | None:
    schedules = plural(outcome.schedules, "schedule")
    if not reached:
        message = (
            f"no deadline was reached in {schedules}: the code under test never blocked in a "
            "timed wait, and no timers tied.\nA timed wait in test code is a guard, and is never "
            "raced. To race it, put it in `with deadline_race.raced():`.\n"
            "In a simpy model, make the completion fall on the very instant of the timeout."
        )
    elif outcome.honest_timeouts == outcome.schedules:
        message = f"the test timed out in each of its {schedules}, so its assertions never ran"
    else:
        return None
    return ScheduleFailure(Finding("nothing-checked", message))
