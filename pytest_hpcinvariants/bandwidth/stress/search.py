"""Tries workloads on a model until one breaks it.

The first failure is shrunk, which makes it easy to follow but hides how bad it is. So the search
goes on for the largest escape, and the finding leads with that.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator

from pytest_hpcinvariants.bandwidth.bounds import Bounds, CeilingReport, add_note, breaks_ceiling
from pytest_hpcinvariants.bandwidth.ceiling import check_floor, check_speed
from pytest_hpcinvariants.bandwidth.messages import bytes_and_seconds
from pytest_hpcinvariants.bandwidth.stress import wording
from pytest_hpcinvariants.bandwidth.stress.driver import (
    MAX_EVENTS,
    MUST_RETURN,
    Model,
    ModelRun,
    Workload,
    drive,
)
from pytest_hpcinvariants.bandwidth.stress.shrink import simpler
from pytest_hpcinvariants.bandwidth.stress.workloads import saturating, workloads
from pytest_hpcinvariants.findings import Finding, is_ignored
from pytest_hpcinvariants.units import Quantity, parse_duration, parse_size

# Budgets are counts, not seconds, so that the result is the same on any machine.
_SEARCH_EVENTS = 2_000_000
_SHRINK_EVENTS = 500_000


@dataclasses.dataclass
class Trial:
    """One workload, what the model did with it, and the verdict."""

    workload: Workload
    run: ModelRun
    report: CeilingReport

    @property
    def is_complete(self) -> bool:
        """True if each transfer was finished or dropped."""
        return len(self.run.finished) + self.run.dropped == len(self.workload)


class Search:
    """One model's search. Call `explore` or `replay` once."""

    def __init__(
        self, model: Model, ceiling: Bounds, max_size: Quantity | None = None, drops: bool = False
    ) -> None:
        if not callable(model):
            raise TypeError(f"stress needs a function model(env), not {model!r}")
        if ceiling.limit == math.inf:
            raise ValueError('stress sizes its workloads by the limit: give limit="100 GiB/s"')
        self._model, self._ceiling, self._drops = model, ceiling, drops
        self._max_size = None if max_size is None else int(parse_size(max_size, "max_size"))
        if self._max_size == 0:
            raise ValueError(f"max_size={max_size!r} must be at least one byte")
        self._seen: set[tuple[tuple[float, int], ...]] = set()
        self._too_dear: list[Workload] = []
        self._largest_run = (0, 0)
        self._times_alone: dict[int, float] = {}
        self._failed_probe: Trial | None = None
        self._floor_caveats: list[Finding] = []
        self._events = self._run = self._left_out = self._checked = self._dropped = 0

    def explore(self, seed: int) -> Trial | None:
        """The failure found, if there is one."""
        proposed = map(self._within_bounds, workloads(self._ceiling, self._time_alone, seed))
        for workload in proposed:
            trial = self._try(workload)
            if trial and not trial.report.ok:
                return self._explained(self._shrunk(trial), self._largest_escape(trial, proposed))
            if self._failed_probe:
                return self._explained(self._failed_probe)
        if self._ceiling.floor:
            return self.replay(self._within_bounds(saturating(self._ceiling)))
        self._require_a_transfer()
        return None

    def replay(self, given: Iterable[tuple[Quantity, Quantity]]) -> Trial | None:
        """Run just this workload, against the floor too."""
        trial = self._judge(_parse_workload(given))
        if trial.is_complete and len(trial.run.finished):
            trial.report.findings += _not_ignored(check_floor(self._ceiling, trial.run.finished))
            self._floor_caveats = [f for f in trial.report.findings if f.severity == "warning"]
        elif self._ceiling.floor:
            self._floor_caveats = [Finding("nothing-checked", wording.FLOOR_NOT_JUDGED, "warning")]
        self._count(trial)
        if not self._run:
            trial.report.findings += _not_ignored(self.caveats())
        if not trial.report.ok:
            return self._explained(trial)
        self._require_a_transfer()
        return None

    def caveats(self) -> list[Finding]:
        """What a pass must own up to."""
        if not self._too_dear and self._events <= _SEARCH_EVENTS:
            return self._floor_caveats
        budgets = MAX_EVENTS, _SEARCH_EVENTS
        message = wording.bounded(self._run, self._left_out, budgets, self._too_dear)
        bounded = Finding("nothing-checked", message, "warning" if self._run else "error")
        return [bounded, *self._floor_caveats]

    def counts(self) -> dict[str, int]:
        """How far the search got, by the labels of the end-of-run summary."""
        return {
            "transfers checked": self._checked,
            "transfers dropped by stressed models": self._dropped,
            "stress workloads run": self._run,
            "stress workloads left out (search bounded)": self._left_out,
        }

    def _require_a_transfer(self) -> None:
        if self._dropped and not self._checked:
            raise TypeError(f"the model dropped every transfer, even a lone one: {MUST_RETURN}")

    def _within_bounds(self, workload: Workload) -> Workload:
        return [(at, max(min(size, self._max_size or size), 1)) for at, size in workload]

    def _time_alone(self, nbytes: int) -> float:
        if nbytes not in self._times_alone:
            self._times_alone[nbytes] = 0.0
            if self._failed_probe is None:
                trial = self._judge(self._within_bounds([(0.0, nbytes)]))
                self._times_alone[nbytes] = float(trial.run.finished.end.sum())
                if trial.run.problem and not trial.report.ok:
                    self._failed_probe = trial
        return self._times_alone[nbytes]

    def _try(self, workload: Workload) -> Trial | None:
        if self._failed_probe or not self._is_new(workload):
            return None
        if not self._can_afford(workload):
            self._left_out += 1
            return None
        trial = self._judge(workload)
        self._count(trial)
        return trial

    def _can_afford(self, workload: Workload) -> bool:
        if self._events > _SEARCH_EVENTS or any(_outweighs(workload, w) for w in self._too_dear):
            return False
        # A correct model may wake every transfer at each arrival and each end. Its cost shows on
        # the largest batch so far, and a still larger one would take many seconds.
        count, events = self._largest_run
        return (
            len(workload) <= count
            or count < 100
            or events * (len(workload) / count) ** 2 < _SEARCH_EVENTS / 2
        )

    def _is_new(self, workload: Workload) -> bool:
        known = len(self._seen)
        self._seen.add(tuple(workload))
        return len(self._seen) > known

    def _count(self, trial: Trial) -> None:
        self._checked += len(trial.run.finished)
        self._dropped += trial.run.dropped
        if trial.is_complete or not trial.report.ok:
            self._run += 1
            self._largest_run = max(self._largest_run, (len(trial.workload), trial.run.events))
        elif not trial.run.problem:
            self._too_dear.append(trial.workload)
            self._left_out += 1

    def _judge(self, workload: Workload) -> Trial:
        run = drive(self._model, workload, self._ceiling, self._drops)
        self._events += run.events
        report = check_speed(self._ceiling, run.finished) if len(run.finished) else CeilingReport()
        if run.problem:
            report.findings.insert(0, Finding("bandwidth-model", run.problem))
        report.findings = _not_ignored(report.findings)
        return Trial(workload, run, report)

    def _shrunk(self, trial: Trial) -> Trial:
        rule = trial.report.findings[0].rule
        last_event = self._events + _SHRINK_EVENTS
        candidates = simpler(trial.workload)
        while not trial.run.interrupted and self._events < last_event:
            candidate = next(candidates, None)
            if candidate is None:
                break
            if self._is_new(workload := self._within_bounds(candidate)):
                attempt = self._judge(workload)
                if any(finding.rule == rule for finding in attempt.report.findings):
                    trial, candidates = attempt, simpler(workload)
        return trial

    def _largest_escape(self, first: Trial, others: Iterator[Workload]) -> Trial:
        largest, last_event = first, self._events + _SHRINK_EVENTS
        if first.run.problem or not breaks_ceiling(first.report):
            return first
        for trial in filter(None, map(self._try, others)):
            if trial.run.problem or self._events > last_event:
                break
            largest = max(largest, trial, key=self._escape)
        return largest

    def _escape(self, trial: Trial) -> tuple[float, float]:
        """How many times too fast the model was, and by how many bytes."""
        if not breaks_ceiling(trial.report):
            return 0.0, 0.0
        moved, took = bytes_and_seconds(trial.run.finished, trial.report.indices)
        factor = self._ceiling.factor(moved, took + self._ceiling.resolution)
        return round(factor, 2), trial.report.excess_bytes

    def _explained(self, smallest: Trial, largest: Trial | None = None) -> Trial:
        """The trial to show, with all the findings on its report."""
        report, run = smallest.report, smallest.run
        if (
            not self._drops
            and len(run.finished) > 1
            and any(run.finished.end == run.finished.start)
        ):
            add_note(report, wording.MAY_BE_DROPS)
        add_note(report, wording.how_to_replay(smallest.workload, self._drops))
        if largest is None or self._escape(largest)[0] <= 1.05 * self._escape(smallest)[0]:
            return smallest
        worst = largest.report.findings[0].message
        message = wording.both_escapes(worst, largest.workload, report.findings[0].message)
        largest.report.findings = [Finding("bandwidth-ceiling", message), *report.findings[1:]]
        return largest


def _not_ignored(findings: list[Finding]) -> list[Finding]:
    """An ignored rule must not end the search for the others."""
    return [finding for finding in findings if not is_ignored(finding.rule)]


def _outweighs(workload: Workload, other: Workload) -> bool:
    return len(workload) >= len(other) and sum(s for _, s in workload) >= sum(s for _, s in other)


def _parse_workload(given: Iterable[tuple[Quantity, Quantity]]) -> Workload:
    try:
        workload = [
            (parse_duration(at, "arrival"), round(parse_size(size, "bytes"))) for at, size in given
        ]
    except (TypeError, ValueError) as error:
        raise ValueError(f"workload must be a list of (arrival time, bytes): {error}") from None
    if not workload:
        raise ValueError("workload is empty: give (arrival time, bytes) pairs, or leave it out")
    return workload
