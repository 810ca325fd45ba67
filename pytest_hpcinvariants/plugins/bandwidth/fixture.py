"""The object behind the `bandwidth` fixture, and what happens to it when the test ends."""

from __future__ import annotations

import dataclasses
import hashlib
import re
import time
import warnings
from typing import Any

import pytest

from pytest_hpcinvariants.bandwidth.ceiling import Ceiling, CeilingReport, add_note
from pytest_hpcinvariants.bandwidth.clocks import Clock, shift_to_host_clock
from pytest_hpcinvariants.bandwidth.ranks import Share, judge_shares, share_of
from pytest_hpcinvariants.bandwidth.recorder import Recorder, Recording, judge
from pytest_hpcinvariants.bandwidth.transfers import Transfers
from pytest_hpcinvariants.findings import Finding, Report
from pytest_hpcinvariants.plugins.bandwidth import MEETING, PLOTS
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.options import marker_arguments, misuse
from pytest_hpcinvariants.plugins.ranks import WORLD
from pytest_hpcinvariants.units import Quantity

_KEYWORDS = ("limit", "latency", "burst", "resolution", "floor", "across_ranks")
_MARKERS_OWN = ""
_IDLE_RANK = "Each rank is checked alone. If only some of them transfer, give across_ranks=True."


class Bandwidth(Recorder):
    """The recorder of the marker's ceiling, and the maker of further ones."""

    def __init__(self, item: pytest.Item) -> None:
        arguments = marker_arguments(item, "bandwidth", _KEYWORDS, positional=2) or {}
        self._across_ranks = arguments.pop("across_ranks", False)
        if not isinstance(self._across_ranks, bool):
            misuse(item, f"across_ranks={self._across_ranks!r} must be True or False")
        if self._across_ranks and MEETING not in item.stash:
            misuse(item, "across_ranks=True needs ranks: add @pytest.mark.mpi(n=...)")
        if arguments and "limit" not in arguments:
            misuse(item, 'the bandwidth marker needs a limit, as in limit="100 GiB/s"')
        try:
            super().__init__(Ceiling(**arguments) if arguments else None)
        except (TypeError, ValueError) as error:
            misuse(item, f"bandwidth marker: {error}")
        self._item = item
        self._links: dict[str, tuple[Recorder, bool]] = {}
        if arguments:
            self._links[_MARKERS_OWN] = (self, self._across_ranks)
        checks_for(item).at_end(self._check_all)
        if PLOTS in item.config.stash:
            checks_for(item).at_end(self._plot_stress_failures, even_after_failure=True)

    def link(
        self,
        name: str,
        limit: Quantity,
        latency: Quantity = 0.0,
        *,
        burst: Quantity = 0.0,
        resolution: Quantity = 0.0,
        floor: Quantity | None = None,
        across_ranks: bool | None = None,
    ) -> Recorder:
        """One more recorder, with a ceiling of its own that is checked as the test ends.

        It follows this recorder's clock and the marker's `across_ranks`, unless given its own.
        """
        if not isinstance(name, str) or not name:
            raise ValueError(f'a link needs a name, as in link("disk", limit=...), not {name!r}')
        if name in self._links:
            raise ValueError(f"the link {name!r} exists: keep its recorder, or use another name")
        if across_ranks and not self._across_ranks:
            raise ValueError("a link across ranks needs across_ranks=True on the bandwidth marker")
        ceiling = Ceiling(limit, latency, burst=burst, resolution=resolution, floor=floor)
        recorder = _Link(ceiling, self)
        self._links[name] = (recorder, self._across_ranks if across_ranks is None else across_ranks)
        return recorder

    def _check_all(self) -> Report:
        checks = checks_for(self._item)
        if not self._links:
            message = (
                "the test has no ceiling: mark it with "
                '@pytest.mark.bandwidth(limit="1 GB/s"), or use bandwidth.link(name, limit=...)'
            )
            return Report([Finding("nothing-checked", message)])
        findings, shares = [], {}
        for name, (recorder, across_ranks) in self._links.items():
            ceiling, recording = recorder._require_ceiling(), recorder._recording()
            counts = {
                "transfers checked": len(recording.transfers) + recording.transfers_stressed,
                "transfers left out": recording.left_out,
                "stress workloads run": recording.workloads_run,
                "stress workloads left out (search bounded)": recording.workloads_left_out,
            }
            for label, count in counts.items():
                if count:
                    checks.count(label, count)
            if across_ranks:
                shares[name] = self._share(ceiling, recording, recorder._chosen_clock())
                findings += _named(name, recording.findings)
            else:
                report = judge(ceiling, recording)
                if name == _MARKERS_OWN and len(self._links) > 1 and not len(recording.transfers):
                    add_note(report, "Transfers on a link do not count against the marker's limit.")
                if WORLD in self._item.config.stash and not len(recording.transfers):
                    add_note(report, _IDLE_RANK)
                _plot(self._item, name, ceiling, recording.transfers, report)
                findings += _named(name, report.findings)
        if shares:
            findings += checks.across_ranks("bandwidth", shares).findings
        return Report(findings)

    def _share(self, ceiling: Ceiling, recording: Recording, clock: Clock | None) -> Share:
        from mpi4py import MPI

        meeting, shift = self._item.stash[MEETING], None
        if len(recording.transfers):
            shift = shift_to_host_clock(recording.transfers, meeting, clock, [time.time, MPI.Wtime])
        return share_of(ceiling, recording, meeting, shift)

    def _plot_stress_failures(self) -> Report:
        for name, (recorder, _) in self._links.items():
            if trial := recorder._tally.stress_failure:
                ceiling, label = recorder._require_ceiling(), f"{name} stress".strip()
                _plot(self._item, label, ceiling, trial.run.finished, trial.report)
        return Report()


class _Link(Recorder):
    def __init__(self, ceiling: Ceiling, parent: Recorder) -> None:
        super().__init__(ceiling)
        self._parent = parent

    def _chosen_clock(self) -> Clock | None:
        return self._clock or self._parent._chosen_clock()

    def _now(self) -> float:
        # From here on the parent must not change the clock that this link runs on.
        self._parent._has_timed |= self._clock is None
        return super()._now()


def judge_ranks(item: pytest.Item, shares_by_rank: dict[int, Any]) -> Report:
    findings = []
    for name in dict.fromkeys(name for shares in shares_by_rank.values() for name in shares):
        shares = {rank: shares[name] for rank, shares in shares_by_rank.items() if name in shares}
        ceiling, transfers, report = judge_shares(shares)
        _plot(item, name, ceiling, transfers, report)
        findings += _named(name, report.findings)
    return Report(findings)


def _named(link: str, findings: list[Finding]) -> list[Finding]:
    if link == _MARKERS_OWN:
        return findings
    return [dataclasses.replace(f, message=f"link {link!r}: {f.message}") for f in findings]


def _plot(
    item: pytest.Item, name: str, ceiling: Ceiling, transfers: Transfers, report: CeilingReport
) -> None:
    folder = item.config.stash.get(PLOTS, None)
    if folder is None or not len(transfers):
        return
    from pytest_hpcinvariants.bandwidth.plot import draw

    world = item.config.stash.get(WORLD, None)
    title = " ".join(filter(None, [item.nodeid, name, f"rank {world.rank}" if world else ""]))
    # Test ids hold anything, so the name is cleaned, and a digest keeps it unique.
    digest = hashlib.sha256(title.encode(errors="replace")).hexdigest()[:8]
    stem = re.sub(r"[^A-Za-z0-9_=]+", "-", title)[-120:].strip("-")
    path = folder / f"{stem}-{digest}.png"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as a letter that the font lacks.
            draw(title, ceiling, transfers, report).savefig(path, dpi=100)
    except OSError as error:
        note = f"could not be saved: {error}"
        warnings.warn(pytest.PytestWarning(f"--hpc-plots: a plot {note}"), stacklevel=1)
    else:
        note = str(path)
    add_note(report, f"Plot: {note}")
