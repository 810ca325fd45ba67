"""One ceiling for the transfers of all ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from pytest_hpcinvariants.bandwidth.ceiling import Ceiling, CeilingReport, check_floor, check_speed
from pytest_hpcinvariants.bandwidth.clocks import Meeting, Shift, shifts_between_hosts
from pytest_hpcinvariants.bandwidth.recorder import Recording, judge
from pytest_hpcinvariants.bandwidth.transfers import Transfers, concatenate
from pytest_hpcinvariants.bandwidth.windows import busy_time
from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.wording import format_ranks

Share = dict[str, Any]

#: From one rank. They travel on its report, as JSON.
MAX_TRANSFERS = 1_000_000


def share_of(
    ceiling: Ceiling, recording: Recording, meeting: Meeting, shift: Shift | None
) -> Share:
    """What one rank sends, as JSON. `shift` leads to its host's clock, if it used real time."""
    transfers = recording.transfers
    if len(transfers) > MAX_TRANSFERS:
        raise ValueError(
            f"this rank has {len(transfers):,} transfers, and across_ranks=True takes "
            f"{MAX_TRANSFERS:,} from each: record fewer, larger ones"
        )
    labels: dict[str, int] = {}
    return {
        "ceiling": vars(ceiling),
        "start": transfers.start.tolist(),
        "end": transfers.end.tolist(),
        "nbytes": transfers.nbytes.tolist(),
        "label_index": [labels.setdefault(label, len(labels)) for label in transfers.labels],
        "labels": list(map(str, labels)),
        "resolution": transfers.resolution,
        "origin": str(transfers.origin),
        "left_out": recording.left_out,
        "workloads_run": recording.workloads_run,
        "meeting": dataclasses.asdict(meeting),
        "shift": shift and dataclasses.asdict(shift),
    }


def judge_shares(shares: Mapping[int, Share]) -> tuple[Ceiling, Transfers, CeilingReport]:
    """The shared ceiling, all transfers on one clock, and the verdict."""
    first = min(shares)
    ceiling = Ceiling(**shares[first]["ceiling"])
    if others := [rank for rank, share in shares.items() if share["ceiling"] != vars(ceiling)]:
        message = (
            f"the ceiling on {format_ranks(others)} is not that of rank {first}, {ceiling}: "
            "give all ranks the same one, or set across_ranks=False"
        )
        return ceiling, concatenate([]), CeilingReport([Finding("nothing-checked", message)])

    active = {rank: share for rank, share in sorted(shares.items()) if share["start"]}
    shifts = _common_clock(active)
    parts = [_transfers(rank, share, shifts[rank].by) for rank, share in active.items()]
    error = max((shift.error for shift in shifts.values()), default=0.0)

    def check(ceiling: Ceiling, merged: Transfers) -> CeilingReport:
        report = check_speed(ceiling, merged, skew=2 * error)
        owners = np.repeat(list(active), [len(part) for part in parts])
        if error and all(finding.rule != "bandwidth-ceiling" for finding in report.findings):
            # The leeway may hide a rank that breaks the ceiling alone, on its own exact clock.
            for rank in active:
                alone = check_speed(ceiling, merged, among=np.flatnonzero(owners == rank))
                if any(finding.rule == "bandwidth-ceiling" for finding in alone.findings):
                    report = alone
                    break
        ranks = tuple(np.unique(owners[report.indices]).tolist())
        report.findings = [
            dataclasses.replace(f, ranks=ranks) if f.rule == "bandwidth-ceiling" else f
            for f in report.findings
        ]
        busy = None
        if error:
            # The least that it can have been, so that a skew never looks like a slow link.
            own_times = (busy_time(part.start, part.end) for part in parts)
            busy = max(busy_time(merged.start + error, merged.end - error), *own_times)
        report.findings += check_floor(ceiling, merged, busy)
        return report

    recording = Recording(
        concatenate(parts),
        left_out=sum(share["left_out"] for share in shares.values()),
        workloads_run=sum(share["workloads_run"] for share in shares.values()),
        findings=_clock_warnings(active),
    )
    return ceiling, recording.transfers, judge(ceiling, recording, check)


def _common_clock(shares: Mapping[int, Share]) -> dict[int, Shift]:
    """By rank, the shift to a common clock. Simulated times already share one."""
    if not shares or any(share["shift"] is None for share in shares.values()):
        return dict.fromkeys(shares, Shift())
    meetings = {rank: Meeting(**share["meeting"]) for rank, share in shares.items()}
    own = {rank: Shift(**share["shift"]) for rank, share in shares.items()}
    latest = {
        rank: float(Fraction(share["origin"])) + max(share["end"]) + own[rank].by
        for rank, share in shares.items()
    }
    return {
        rank: Shift(own[rank].by + host.by, own[rank].error + host.error)
        for rank, host in shifts_between_hosts(meetings, latest).items()
    }


def _clock_warnings(shares: Mapping[int, Share]) -> list[Finding]:
    unreal = [rank for rank, share in shares.items() if share["shift"] is None]
    if len(unreal) in (0, len(shares)) or len({s["meeting"]["host"] for s in shares.values()}) == 1:
        return []
    message = (
        f"the hosts' clocks were not aligned, since the times of {format_ranks(unreal)} are not "
        "readings of a clock during this test, as the others' are: call use_clock on every rank"
    )
    return [Finding("nothing-checked", message, "warning", tuple(unreal))]


def _transfers(rank: int, share: Share, shift: float) -> Transfers:
    labels = np.array([f"rank {rank}  {label}" for label in share["labels"]], dtype=object)
    start, end, origin = np.array(share["start"]), np.array(share["end"]), Fraction(share["origin"])
    resolution = share["resolution"]
    if shift:
        # Near zero the times look finer than the floats that they came from.
        resolution += 2 * float(np.spacing(abs(end).max()))
        start, end, origin = start + (shift + origin), end + (shift + origin), Fraction(0)
    return Transfers(
        start,
        end,
        share["nbytes"],
        resolution=resolution,
        labels=labels[share["label_index"]],
        origin=origin,
    )
