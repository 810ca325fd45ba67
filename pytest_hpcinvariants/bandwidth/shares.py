"""What one rank sends for a check that needs all ranks' transfers.

A `Share` travels on the rank's report as JSON, so the check adds no communication to the test.
`ranks` judges the shares when they have all come in.
"""

from __future__ import annotations

import dataclasses
from fractions import Fraction
from typing import Any

import numpy as np

from pytest_hpcinvariants.bandwidth.bounds import Bounds
from pytest_hpcinvariants.bandwidth.claims import Claim
from pytest_hpcinvariants.bandwidth.clocks import BarrierTimes, Shift
from pytest_hpcinvariants.bandwidth.labels import Labels
from pytest_hpcinvariants.bandwidth.recording import Recording
from pytest_hpcinvariants.bandwidth.traffic.log import TrafficLog
from pytest_hpcinvariants.bandwidth.transfers import Transfers
from pytest_hpcinvariants.bandwidth.volume import Budget

#: From one rank.
MAX_TRANSFERS = 1_000_000


@dataclasses.dataclass
class Share:
    """One rank's recording, and what is needed to put it on a clock with the others'."""

    recording: Recording
    barriers: BarrierTimes
    #: From the recording's clock to the host's, or None if its times are not real ones.
    shift: Shift | None
    #: False if each rank is still judged alone, and only needs the others' logs of traffic.
    across_ranks: bool = True
    traffic: TrafficLog | None = None

    def to_json(self) -> dict[str, Any]:
        """Raises `ValueError` if there are too many transfers to send."""
        recording = self.recording
        count = len(recording.transfers) + len(self.traffic.entries if self.traffic else ())
        if count > MAX_TRANSFERS:
            raise ValueError(
                f"this rank has {count:,} transfers, and a check over all ranks takes "
                f"{MAX_TRANSFERS:,} from each: make the test smaller, or record fewer, larger ones"
            )
        return {
            "recording": {
                **vars(recording),
                "transfers": _transfers_to_json(recording.transfers),
                "ceiling": recording.ceiling and vars(recording.ceiling),
                "budget": vars(recording.budget),
                "claims": list(map(vars, recording.claims)),
                "findings": [],  # The rank reports those itself.
            },
            "barriers": vars(self.barriers),
            "shift": self.shift and vars(self.shift),
            "across_ranks": self.across_ranks,
            "traffic": self.traffic and self.traffic.to_json(),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Share:
        sent = fields["recording"]
        rebuilt = {
            "transfers": _transfers_from_json(sent["transfers"]),
            "ceiling": sent["ceiling"] and Bounds(**sent["ceiling"]),
            "budget": Budget(**sent["budget"]),
            "claims": [Claim(**claim) for claim in sent["claims"]],
        }
        return cls(
            Recording(**{**sent, **rebuilt}),
            BarrierTimes(**fields["barriers"]),
            fields["shift"] and Shift(**fields["shift"]),
            fields["across_ranks"],
            fields["traffic"] and TrafficLog.from_json(fields["traffic"]),
        )


def _transfers_to_json(transfers: Transfers) -> dict[str, Any]:
    sources = transfers.sources
    return {
        "columns": [each.tolist() for each in (transfers.start, transfers.end, transfers.nbytes)],
        "labels": [list(map(str, sources.names)), sources.codes.tolist(), sources.lines.tolist()],
        "resolution": transfers.resolution,
        "origin": str(transfers.origin),
        "hints": transfers.hints,
    }


def _transfers_from_json(fields: dict[str, Any]) -> Transfers:
    names, codes, lines = fields["labels"]
    transfers = Transfers(
        *fields["columns"],
        resolution=fields["resolution"],
        labels=Labels(names, np.array(codes, np.intp), np.array(lines, np.intp)),
        origin=Fraction(fields["origin"]),
    )
    transfers.hints = tuple(fields["hints"])
    return transfers
