"""Searches the schedules of one test, and comes to one result.

The plain schedule runs twice, to see that the test repeats. The first pass then races the waits
of the code under test, and the second the test's own waits as well. A schedule that fails is
cross-checked and run again before it is reported.
"""

from __future__ import annotations

import dataclasses

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.races.judging.causes import Cause, HonestTimeouts, judge
from pytest_hpcinvariants.races.judging.cross_check import Blame, CrossCheck
from pytest_hpcinvariants.races.judging.explaining import (
    ScheduleFailure,
    explain,
    first_difference,
    moved_waits,
)
from pytest_hpcinvariants.races.runtime.record import Halt, ScheduleRecord
from pytest_hpcinvariants.races.runtime.tracing import SetFinder
from pytest_hpcinvariants.races.schedule_runner import RepeatableTest, ScheduleRunner
from pytest_hpcinvariants.races.search.choices import Choices, Plan, ScheduleSearch
from pytest_hpcinvariants.races.search.tokens import ReplayToken
from pytest_hpcinvariants.races.settings import MARKER_BUDGET, SUITE_BUDGET, RaceSettings
from pytest_hpcinvariants.wording import plural

# How often a failed schedule is tried again, in a test that a set keeps from repeating.
_TRIES_WITH_A_SET = 20
_UNCLEAR = "\nThis is only a warning, as the test may rely on the timing that the schedule changed."
_MAY_LACK_A_PARTNER = "\nThis is only a warning, as it may have waited for the call that gave up."
_DETERMINISM_ADVICE = (
    "Each run must do the same under the same schedule. Look for state that outlives a run\n"
    "(a global, a cache, a wider-scoped fixture), a loop over a set of objects, a random\n"
    "generator with no seed, or real I/O."
)


@dataclasses.dataclass
class SearchOutcome:
    """The figures of a search, and what it found."""

    schedules: int = 0
    injected: int = 0
    honest_timeouts: int = 0
    #: None for a search that a failure cut short, and for a replay.
    exhausted: bool | None = None
    #: Its finding may be a warning.
    failure: ScheduleFailure | None = None
    #: The set that made runs of one schedule differ. The search went on, but cannot be exhausted.
    unordered_set: str | None = None


class _SearchOver(Exception):
    """Carries the failure that ends a search."""


class Explorer:
    """Explores one test, with `search()` or `replay(token)`.

    With `unmarked`, as under `--hpc-races`, the test's author has not asked for a search. Then the
    budget is smaller, and what is not certainly the code's fault is only a warning.
    """

    def __init__(self, test: RepeatableTest, settings: RaceSettings, unmarked: bool = False):
        self._test_id = test.id
        self._settings = settings
        self._unmarked = unmarked
        self._budget = SUITE_BUDGET if unmarked else MARKER_BUDGET
        self._runner = ScheduleRunner(test, settings.seed)
        self._runner.refuses_real_world = unmarked
        self._honest = HonestTimeouts(settings, self._runner.sources)
        self._cross_check = CrossCheck(self._runner, self._honest, unmarked)
        self._outcome = SearchOutcome()
        self._reached_deadline = self._reached_own_wait = False

    def search(self) -> SearchOutcome:
        with self._runner.in_control():
            try:
                self._search()
            except _SearchOver as over:
                self._outcome.failure, self._outcome.exhausted = over.args[0], None
        return self._outcome

    def replay(self, token: ReplayToken) -> SearchOutcome:
        def run() -> ScheduleRecord:
            return self._runner.run(Choices(token.plan), token.races_own_waits)

        with self._runner.in_control():
            record = run()
            if not record.choices.followed_plan:
                record = run()  # The first run in a process may have more to set up.
            if judge(record, self._honest).timeouts:
                self._honest.usual_seconds = self._runner.run(Choices(Plan())).clock.now / 1e9
            cause = self._cause(record)
            if cause is not None and record.choices.followed_plan:
                self._runner.settle_in()
                cause = cause if self._cross_check.blame(record, cause) else None
        self._count(record, failed=cause is not None)
        if not record.choices.followed_plan:
            message = (
                f"the token {token} no longer fits the code: the test took other steps than when "
                "it was made.\nRun without --hpc-replay to search afresh."
            )
            self._outcome.failure = ScheduleFailure(Finding("nondeterministic", message))
        elif cause is not None:
            self._outcome.failure = self._explain(record, cause)
        return self._outcome

    def _search(self) -> None:
        plain = self._run_plain()
        self._runner.settle_in()
        self._honest.usual_seconds = plain.clock.now / 1e9
        if self._unmarked:
            self._runner.step_limit = 3_000 + 10 * plain.steps
        exhausted = self._run_pass(plain)
        checked_code = self._reached_deadline
        races_own = self._reached_own_wait and self._settings.own_waits != "guard"
        if races_own and (self._outcome.failure is None or self._settings.own_waits == "race"):
            # Its plain schedule is the same, but offers more departures.
            plain = self._runner.run(Choices(Plan()), races_own_waits=True)
            only_warns = checked_code and self._settings.own_waits == "auto"
            exhausted &= self._run_pass(plain, only_warns)
        self._outcome.exhausted = exhausted and self._outcome.unordered_set is None
        if self._outcome.failure is None:
            # With no marker, it is enough that there was something to search.
            is_varied = self._unmarked and (self._outcome.schedules > 1 or plain.clock.origins)
            self._require_checked(plain, bool(checked_code or races_own or is_varied))

    def _run_plain(self) -> ScheduleRecord:
        """Run the plain schedule until it has passed twice in the same way."""
        first = self._runner.run(Choices(Plan()))
        if self._unmarked:
            self._honest.tolerate(first)
        if self._cause(first) is not None and self._runner.random.was_drawn_from():
            self._runner.random.uses_given_states = True
            first = self._runner.run(Choices(Plan()))
        cause = self._cause(first)
        self._count(first, failed=cause is not None)
        if cause is not None:
            raise _SearchOver(self._explain(first, cause))
        again = self._runner.run(Choices(Plan()))
        if len(again.rows) < len(first.rows) and self._cause(again) is None:
            # The first run may have filled a cache.
            first, again = again, self._runner.run(Choices(Plan()))
        if self._cause(again) is not None:
            raise _SearchOver(self._nondeterministic(again, first_difference(first, again)))
        if again.choices.checksum != first.choices.checksum:
            self._require_a_set_to_blame(again, first_difference(first, again))
        return again

    def _run_pass(self, plain: ScheduleRecord, only_warns: bool = False) -> bool:
        """Search from this plain schedule. True if no schedule within the bounds is left."""
        settings, is_late = self._settings, self._budget.timer()
        budget = settings.schedules or self._budget.schedules(plain.steps)
        search = ScheduleSearch(budget, settings.preemptions, settings.deadlines, settings.seed)
        search.learn(plain.choices)
        try:
            while choices := search.next():
                record = self._runner.run(choices, plain.clock.races_own_waits)
                search.learn(choices, go_on=self._examine(record))
                if not settings.schedules and is_late():
                    break
        except _SearchOver as over:
            if not only_warns or self._unmarked:
                raise
            failure = over.args[0]
            if failure.finding.rule in ("deadline-race", "deadlock"):
                raise _SearchOver(_as_warning(failure)) from None
            return False
        return search.exhausted

    def _examine(self, record: ScheduleRecord) -> bool:
        """Judge one schedule. False if it failed, so that departing further would tell nothing."""
        cause = self._cause(record)
        if not record.choices.followed_plan:
            self._require_a_set_to_blame(record, "it took other steps than before.")
        blame = Blame.NONE if cause is None else self._blame(record, cause)
        self._count(record, failed=blame != Blame.NONE)
        if cause is None or blame == Blame.NONE:
            return cause is None or self._cause(record) is None
        doubt = self._doubt(record, cause, blame)
        if doubt is None:
            raise _SearchOver(self._confirm(record, cause))
        if self._outcome.failure is None:  # The search goes on, as it may still find an error.
            self._outcome.failure = _as_warning(self._confirm(record, cause), doubt)
        return False

    def _doubt(self, record: ScheduleRecord, cause: Cause, blame: Blame) -> str | None:
        """None for a failure that is certain. Otherwise, what its warning should add."""
        if self._unmarked and blame == Blame.UNCLEAR:
            return _UNCLEAR
        if self._unmarked and _needs_own_waits(record, cause):
            return ""
        is_starved = not isinstance(cause, Halt) and cause.starved_wait is not None
        if is_starved and not all(wait.is_own for wait in moved_waits(record, cause)):
            return _MAY_LACK_A_PARTNER
        return None

    def _blame(self, record: ScheduleRecord, cause: Cause) -> Blame:
        if self._unmarked and isinstance(cause, Halt) and cause.ran_out_of_steps:
            return Blame.NONE  # The limit is low here, so it may only have been long.
        return self._cross_check.blame(record, cause)

    def _confirm(self, record: ScheduleRecord, cause: Cause) -> ScheduleFailure:
        """Blame the schedule only if it fails again, and no earlier one has done the damage."""
        if isinstance(cause, Halt) and cause.rule == "uncontrolled":
            return self._explain(record, cause)
        for _ in range(_TRIES_WITH_A_SET if self._outcome.unordered_set else 1):
            again = self._runner.run(Choices(record.choices.taken), record.clock.races_own_waits)
            if again.choices.followed_plan and (second := self._cause(again)):
                break
        else:
            raise _SearchOver(self._nondeterministic(record, "it failed once and then did not."))
        if self._unmarked and self._cause(plain := self._runner.run(Choices(Plan()))):
            raise _SearchOver(self._nondeterministic(plain, "it passed at first, and now fails."))
        return self._explain(again, second)

    def _require_a_set_to_blame(self, record: ScheduleRecord, how: str) -> None:
        """Runs that differ in the order of a set are all real, so the search can go on."""
        if self._outcome.unordered_set is None:
            failure = self._nondeterministic(record, how)
            if failure.finding.rule == "nondeterministic":
                finder = SetFinder(self._runner.sources)
                self._runner.run(Choices(Plan()), tracer=finder)
                self._outcome.unordered_set = finder.found
            if self._outcome.unordered_set is None:
                raise _SearchOver(failure)

    def _require_checked(self, plain: ScheduleRecord, reached: bool) -> None:
        schedules = plural(self._outcome.schedules, "schedule")
        if not reached and plain.real_world:
            message = f"no deadline was reached: the test {plain.real_world}, which stays real"
        elif not reached:
            message = (
                f"no deadline was reached in {schedules}: the code under test never blocked in a "
                f"timed wait, and no timers tied.\n{self._advice_on_own_waits()}\n"
                "In a simpy model, make the completion fall on the very instant of the timeout."
            )
        elif self._outcome.honest_timeouts == self._outcome.schedules:
            message = f"the test timed out in each of its {schedules}, so its assertions never ran"
        else:
            return
        raise _SearchOver(ScheduleFailure(Finding("nothing-checked", message)))

    def _advice_on_own_waits(self) -> str:
        if self._settings.own_waits != "guard":
            return "Nor did the test itself wait or sleep while anything else went on."
        return (
            'With own_waits="guard", a timed wait in test code is never raced. To race one, put '
            "it in `with deadline_race.raced():`."
        )

    def _cause(self, record: ScheduleRecord) -> Cause | None:
        cause = judge(record, self._honest).cause
        if cause is None or record.real_world is None:
            return cause
        if isinstance(cause, Halt) and cause.rule == "uncontrolled":
            return cause
        # The virtual clock runs ahead of anything real, which is enough to fail a correct test.
        if not record.clock.now and not isinstance(cause, Halt):
            return cause
        failed = self._explain(record, cause).finding.message.splitlines()[0].rstrip(":")
        reason = f"the test {record.real_world}, which does not keep to the virtual clock"
        advice = f"It then failed, perhaps for that reason alone: {failed}"
        return Halt("uncontrolled", reason, advice=advice, progress=cause.progress)

    def _count(self, record: ScheduleRecord, failed: bool) -> None:
        judgement = judge(record, self._honest)
        self._outcome.schedules += 1
        self._outcome.injected += len(record.clock.injected)
        self._outcome.honest_timeouts += not failed and bool(judgement.timeouts or judgement.cause)
        self._reached_deadline |= record.clock.reached_deadline
        self._reached_own_wait |= record.clock.reached_own_wait

    def _explain(self, record: ScheduleRecord, cause: Cause) -> ScheduleFailure:
        token = ReplayToken(self._test_id, record.choices.taken, record.clock.races_own_waits)
        return explain(record, cause, self._honest, token.advice())

    def _nondeterministic(self, record: ScheduleRecord, how: str) -> ScheduleFailure:
        cause = self._cause(record)
        failure = None if cause is None else self._explain(record, cause)
        if failure is not None and failure.finding.rule == "uncontrolled":
            return failure
        message = f"the test is not deterministic: under the same schedule {how}\n"
        if failure is not None:
            message += f"That run failed: {failure.finding.message.splitlines()[0].rstrip(':')}\n"
        found = self._outcome.unordered_set
        message += f"The likely cause is {found}." if found else _DETERMINISM_ADVICE
        finding = Finding("nondeterministic", message)
        return ScheduleFailure(finding, traceback=failure.traceback if failure else None)


def _needs_own_waits(record: ScheduleRecord, cause: Cause) -> bool:
    own = [wait.is_own for wait in moved_waits(record, cause)]
    return any(own) and (record.clock.races_own_waits or all(own))


def _as_warning(failure: ScheduleFailure, why: str = "") -> ScheduleFailure:
    """Every warning of a search has the one rule, by which it can be silenced."""
    finding = failure.finding
    message = "a deadlock: " * (finding.rule == "deadlock") + finding.message + why
    return ScheduleFailure(Finding("deadline-race", message, "warning", location=finding.location))
