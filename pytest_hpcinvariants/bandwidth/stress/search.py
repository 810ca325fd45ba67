"""Tries workloads on a model until one breaks it, then shrinks that one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable

from pytest_hpcinvariants.bandwidth.ceiling import (
    Ceiling,
    CeilingReport,
    add_note,
    check_floor,
    check_speed,
)
from pytest_hpcinvariants.bandwidth.stress.driver import MAX_EVENTS, Model, Run, Workload, drive
from pytest_hpcinvariants.bandwidth.stress.shrink import simpler
from pytest_hpcinvariants.bandwidth.stress.workloads import saturating, workloads
from pytest_hpcinvariants.findings import Finding, is_ignored
from pytest_hpcinvariants.units import Quantity, parse_duration, parse_size
from pytest_hpcinvariants.wording import plural

# Budgets are counts, not seconds, so that the result is the same on any machine.
_SEARCH_EVENTS = 2_000_000
_SHRINK_EVENTS = 500_000


@dataclasses.dataclass
class Trial:
    """One workload, what the model did with it, and the verdict."""

    workload: Workload
    run: Run
    report: CeilingReport


class Search:
    """One model's search. Its public counts say how far it got."""

    def __init__(self, model: Model, ceiling: Ceiling, max_size: Quantity | None = None) -> None:
        if not callable(model):
            raise TypeError(f"stress needs a function model(env), not {model!r}")
        self._model = model
        self._ceiling = ceiling
        self._max_size = None if max_size is None else int(parse_size(max_size, "max_size"))
        if self._max_size == 0:
            raise ValueError(f"max_size={max_size!r} must be at least one byte")
        self._seen: set[tuple[tuple[float, int], ...]] = set()
        self._events = 0
        self._too_dear: list[Workload] = []
        self._largest_run = (0, 0)
        self._times_alone: dict[int, float] = {}
        self._failed_probe: Trial | None = None
        self.workloads_left_out = 0
        self.workloads_run = 0
        self.transfers_checked = 0

    def explore(self, seed: int) -> Trial | None:
        """The simplest failure found, if there is one."""
        for workload in workloads(self._ceiling, self._time_alone, seed):
            trial = self._try(self._within_bounds(workload))
            if trial and not trial.report.ok:
                return self._explained(self._shrunk(trial))
            if self._failed_probe:
                return self._explained(self._failed_probe)
        if self._ceiling.floor:
            return self.replay(self._within_bounds(saturating(self._ceiling)))
        return None

    def replay(self, given: Iterable[tuple[Quantity, Quantity]]) -> Trial | None:
        """Run just this workload, against the floor too."""
        workload = _parse_workload(given)
        trial = self._judge(workload)
        if len(trial.run.finished) == len(workload):
            trial.report.findings += _not_ignored(check_floor(self._ceiling, trial.run.finished))
        self._count(trial)
        if not self.workloads_run:
            trial.report.findings += _not_ignored(self.caveats())
        return None if trial.report.ok else self._explained(trial)

    def caveats(self) -> list[Finding]:
        """What a pass must own up to."""
        if not self._too_dear and self._events <= _SEARCH_EVENTS:
            return []
        message = (
            f"the stress search was bounded: it ran {plural(self.workloads_run, 'workload')} to "
            f"the end and left out {self.workloads_left_out:,}. The model gets {MAX_EVENTS:,} "
            f"events for one workload and {_SEARCH_EVENTS:,} in all; if it works in small steps, "
            "give max_size= to keep the transfers small."
        )
        if self._too_dear:
            message += (
                " It needs more for this workload, or never completes it: "
                f"{_as_source(self._too_dear[0])}"
            )
        return [Finding("nothing-checked", message, "warning" if self.workloads_run else "error")]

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
            self.workloads_left_out += 1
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
        self.transfers_checked += len(trial.run.finished)
        if len(trial.run.finished) == len(trial.workload) or not trial.report.ok:
            self.workloads_run += 1
            self._largest_run = max(self._largest_run, (len(trial.workload), trial.run.events))
        elif not trial.run.problem:
            self._too_dear.append(trial.workload)
            self.workloads_left_out += 1

    def _judge(self, workload: Workload) -> Trial:
        run = drive(self._model, workload, self._ceiling)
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

    def _explained(self, trial: Trial) -> Trial:
        add_note(
            trial.report,
            f"\nTo run just this workload of "
            f"{plural(len(trial.workload), 'transfer')}, each (arrival time, bytes):\n\n"
            f"    bandwidth.stress(model, workload={_as_source(trial.workload)})",
        )
        return trial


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


def _as_source(workload: Workload) -> str:
    """A Python expression, with long runs of one transfer written as products."""
    parts = []
    for (at, size), run in itertools.groupby(workload):
        text, count = f"({at!r}, {size:_})", len(list(run))
        parts += [f"*[{text}] * {count}"] if count > 3 else [text] * count
    lines = (", ".join(parts[i : i + 3]) for i in range(0, len(parts), 3))
    return "[" + ",\n        ".join(lines) + "]"
