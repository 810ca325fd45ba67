"""Collects a test's transfers, from any thread, task or simpy process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NoReturn

import simpy

from pytest_hpcinvariants.bandwidth.ceiling import Ceiling, CeilingReport, add_note
from pytest_hpcinvariants.bandwidth.clocks import Clock
from pytest_hpcinvariants.bandwidth.stress.driver import Model
from pytest_hpcinvariants.bandwidth.stress.search import Search, Trial
from pytest_hpcinvariants.bandwidth.transfers import Transfers, concatenate, problem_with
from pytest_hpcinvariants.findings import Finding, InvariantError, Report
from pytest_hpcinvariants.frames import format_location, user_frame
from pytest_hpcinvariants.units import Quantity, parse_duration, parse_size
from pytest_hpcinvariants.wording import plural

_cached_location = functools.lru_cache(1024)(format_location)


@dataclasses.dataclass
class Recording:
    """What a recorder has seen so far."""

    transfers: Transfers
    left_out: int = 0
    workloads_run: int = 0
    workloads_left_out: int = 0
    transfers_stressed: int = 0
    #: Findings that come from the recording itself, not from the ceiling.
    findings: list[Finding] = dataclasses.field(default_factory=list)
    stress_failure: Trial | None = None


class Recorder:
    """Records transfers for one ceiling. The `bandwidth` fixture is one of these."""

    def __init__(self, ceiling: Ceiling | None) -> None:
        self._ceiling = ceiling
        self._clock: Clock | None = None
        self._clock_source: object = None
        self._has_timed = False
        self._lock = threading.Lock()
        self._home_thread = threading.current_thread()
        self._open: dict[Hashable, tuple[float, float, str]] = {}
        self._unentered: dict[object, str] = {}
        self._rows: list[tuple[float, float, float, str]] = []
        self._added: list[Transfers] = []
        self._tally = Recording(concatenate([]))

    def __repr__(self) -> str:
        return f"<Recorder of {self._ceiling}>"

    def use_clock(self, clock: simpy.Environment | Clock) -> None:
        """Time transfers by a simpy environment, or by a function that returns seconds."""
        source: Any = clock
        if not hasattr(source, "now") and not callable(source):
            self._refuse(
                f"use_clock needs a simpy environment or a function that returns seconds, "
                f"not {clock!r}",
                TypeError,
            )
        if source == self._clock_source:
            return
        if self._has_timed:
            self._refuse(
                "use_clock came after a transfer was timed on another clock, and their times "
                "cannot be compared: call it first, or give each clock its own bandwidth.link()"
            )
        self._clock_source = source
        self._clock = source if callable(source) else lambda: source.now

    def record(self, nbytes: Quantity, start: Quantity, end: Quantity) -> None:
        """Add a transfer that you timed yourself, in seconds."""
        size = self._size(nbytes)
        self._finish(size, self._seconds(start, "start"), self._seconds(end, "end"), _caller())

    def transfer(self, nbytes: Quantity) -> contextlib.AbstractContextManager[None]:
        """Time the block, which may yield or await. If it raises, the transfer is left out."""
        size, key, location = self._size(nbytes), object(), _caller()
        # Another thread may be just about to enter its block when the test ends.
        if threading.current_thread() is self._home_thread:
            self._unentered[key] = location
        return self._timed(size, key, location)

    def begin(self, key: Hashable, nbytes: Quantity) -> None:
        """Start timing a transfer that `end(key)` or `cancel(key)` will close."""
        entry = (self._size(nbytes), self._now(), _caller())
        if (earlier := self._open.setdefault(key, entry)) is not entry:
            self._refuse(
                f"begin({key!r}) while that key is still open from {earlier[2]}: "
                "end or cancel it first, or give each transfer its own key"
            )

    def end(self, key: Hashable) -> None:
        """Finish the transfer begun under `key`."""
        size, start, location = self._close(key, "end")
        self._finish(size, start, self._now(), location)

    def cancel(self, key: Hashable) -> None:
        """Leave out the transfer begun under `key`."""
        self._close(key, "cancel")
        with self._lock:
            self._tally.left_out += 1

    def add(self, transfers: Transfers) -> None:
        """Add many transfers at once, such as those from `read_trace`."""
        self._require_ceiling()
        if not isinstance(transfers, Transfers):
            self._refuse(
                f"add needs Transfers, not {type(transfers).__name__}: "
                "use read_trace(path) or Transfers(start=, end=, nbytes=)",
                TypeError,
            )
        self._added.append(transfers)

    def stress(
        self,
        model: Model,
        *,
        workload: Iterable[tuple[Quantity, Quantity]] | None = None,
        max_size: Quantity | None = None,
        seed: int = 0,
    ) -> None:
        """Search for a workload that breaks the ceiling, and raise `InvariantError` with it.

        `model(env)` builds a fresh device and returns `submit(nbytes)`, which returns a simpy
        event or a generator. `workload` runs just those (arrival time, bytes) pairs instead.
        `max_size` bounds the size of one transfer, for a model that cannot take any size.
        """
        search = Search(model, self._require_ceiling(), max_size)
        failure = search.explore(seed) if workload is None else search.replay(workload)
        with self._lock:
            self._tally.workloads_run += max(search.workloads_run, failure is not None)
            self._tally.workloads_left_out += search.workloads_left_out
            self._tally.transfers_stressed += search.transfers_checked
            self._tally.stress_failure = failure or self._tally.stress_failure
            self._tally.findings += [] if failure else search.caveats()
        if failure:
            raise InvariantError(failure.report.findings) from failure.run.error

    def check(self) -> CeilingReport:
        """Check what has been recorded so far. A test's end does this by itself."""
        return judge(self._require_ceiling(), self._recording())

    @contextlib.contextmanager
    def _timed(self, size: float, key: object, location: str) -> Iterator[None]:
        self._unentered.pop(key, None)
        self._open[key] = (size, self._now(), location)
        try:
            yield
        except BaseException:
            self.cancel(key)
            raise
        self.end(key)

    def _recording(self) -> Recording:
        rows = self._rows.copy()
        nbytes, start, end, labels = zip(*rows, strict=True) if rows else ((), (), (), ())
        transfers = concatenate([Transfers(start, end, nbytes, labels=labels), *self._added])
        left_out = self._tally.left_out + len(self._open)
        message = "transfer() times only a block: write `with bandwidth.transfer(nbytes):`"
        findings = self._tally.findings + [
            Finding("nothing-checked", message, location=location)
            for location in dict.fromkeys(self._unentered.copy().values())
        ]
        return dataclasses.replace(
            self._tally, transfers=transfers, left_out=left_out, findings=findings
        )

    def _chosen_clock(self) -> Clock | None:
        return self._clock

    def _now(self) -> float:
        clock = self._chosen_clock()
        if clock is None and not self._has_timed and _in_simpy_process():
            self._refuse(
                "this transfer runs in a simpy process but would be timed by the wall clock: "
                "call bandwidth.use_clock(env) first"
            )
        self._has_timed = True
        return self._seconds((clock or time.perf_counter)(), "the clock's reading")

    def _close(self, key: Hashable, verb: str) -> tuple[float, float, str]:
        entry = self._open.pop(key, None)
        if entry is None:
            self._refuse(
                f"{verb}({key!r}) without a begin: call begin({key!r}, nbytes) first, "
                "and close each transfer once"
            )
        return entry

    def _finish(self, size: float, start: float, end: float, location: str) -> None:
        if problem := problem_with(size, start, end):
            self._refuse(problem)
        self._rows.append((size, start, end, location))

    def _size(self, nbytes: Quantity) -> float:
        self._require_ceiling()
        try:
            return parse_size(nbytes, "nbytes")
        except (TypeError, ValueError) as error:
            self._refuse(str(error), type(error))

    def _seconds(self, value: Quantity, name: str) -> float:
        # A reading, unlike a duration, may be negative.
        if isinstance(value, float | numbers.Real):
            return float(value)
        try:
            return parse_duration(value, name)
        except (TypeError, ValueError) as error:
            self._refuse(str(error), type(error))

    def _require_ceiling(self) -> Ceiling:
        if self._ceiling is None:
            self._refuse(
                "there is no ceiling to check against: mark the test with "
                '@pytest.mark.bandwidth(limit="1 GB/s"), or use bandwidth.link(name, limit=...)'
            )
        return self._ceiling

    def _refuse(self, problem: str, kind: type[Exception] = ValueError) -> NoReturn:
        if threading.current_thread() is not self._home_thread:
            # An exception that ends a thread does not fail the test.
            message = f"a thread could not record its transfer: {problem}"
            finding = Finding("nothing-checked", message, location=_caller())
            with self._lock:
                if all(known.location != finding.location for known in self._tally.findings):
                    self._tally.findings.append(finding)
        raise kind(problem) from None


def judge(
    ceiling: Ceiling,
    recording: Recording,
    check: Callable[[Ceiling, Transfers], CeilingReport] = Ceiling.check,
) -> CeilingReport:
    """Check a recording, allowing for a stress search in the place of transfers."""
    if len(recording.transfers):
        report = check(ceiling, recording.transfers)
    elif recording.workloads_run or not Report(recording.findings).ok:
        report = CeilingReport()
    else:
        message = (
            "no transfer finished, so the ceiling was not checked. Record some with the "
            "bandwidth fixture's transfer(), record() or add(), or call its stress(model)."
        )
        report = CeilingReport([Finding("nothing-checked", message)])
    if recording.left_out:
        left_out = plural(recording.left_out, "transfer")
        add_note(report, f"Left out: {left_out} still open, cancelled or ended by an exception.")
        if report.findings and report.findings[-1].rule == "bandwidth-floor":
            add_note(report, "Any share of the link that those took is missing from this rate.")
    report.findings += recording.findings
    return report


def _caller() -> str:
    frame = user_frame()
    return _cached_location(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def _in_simpy_process() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is simpy.Environment.step.__code__ for frame, _ in frames)
