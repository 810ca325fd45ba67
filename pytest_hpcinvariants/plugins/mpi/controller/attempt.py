"""What the ranks of a pool said about one test."""

from __future__ import annotations

import dataclasses
from typing import Literal

from pytest_hpcinvariants.mpi.channel import Message


@dataclasses.dataclass
class Record:
    """What one rank said about one test."""

    reports: list[Message] = dataclasses.field(default_factory=list)
    xfail: Message | None = None
    done: Message | None = None
    #: For a rank that did not finish: its phase, stack and output.
    status: Message | None = None

    def ending(self) -> list[tuple[str, str, str]]:
        """Equal for ranks that ended the same way, and empty for one that passed."""
        return [
            (report["when"], report["outcome"], report["signature"])
            for report in self.reports
            if report["outcome"] != "passed"
        ]


@dataclasses.dataclass
class Attempt:
    """One test on one pool."""

    records: dict[int, Record]
    #: Why we stopped waiting, if some rank did not finish.
    stop: Literal["stranded", "timeout", "death", "exit"] | None = None
    #: The ranks that died, and the words for it.
    dead: list[int] = dataclasses.field(default_factory=list)
    deaths: str = ""
    timeout: float = 0.0
    seconds: float = 0.0
    exit_request: Message | None = None

    def is_plain_pass(self) -> bool:
        """True if nothing that the controller has yet to judge can fail the test."""
        return self.left_pool_clean() and not any(
            record.xfail or record.ending() or any("extra" in each for each in record.reports)
            for record in self.records.values()
        )

    def has(self, outcome: str) -> bool:
        return any(outcome == each[1] for r in self.records.values() for each in r.ending())

    def left_traffic(self) -> bool:
        return any(record.done and record.done["traffic"] for record in self.records.values())

    def left_pool_clean(self) -> bool:
        first = next(iter(self.records.values())).ending()
        return self.stop is None and all(
            record.done is not None
            and not record.done["traffic"]
            and not record.done["spent"]
            and record.ending() == first
            for record in self.records.values()
        )
