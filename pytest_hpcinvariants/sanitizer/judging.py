"""Judges what the ranks had at the end of a test, all together. It runs where MPI does not."""

from __future__ import annotations

import base64
import dataclasses
import pickle
from collections.abc import Mapping

from pytest_hpcinvariants.findings import Finding, is_ignored
from pytest_hpcinvariants.sanitizer.rules import conflicts
from pytest_hpcinvariants.sanitizer.rules.leftovers import Leftover, left_behind
from pytest_hpcinvariants.sanitizer.state.history import MAX_ENTRIES, NEVER, AccessHistory


@dataclasses.dataclass
class Ending:
    """What one rank's sanitizer has to say when its test is over."""

    calls_made: int
    findings: list[Finding]
    blind_spots: list[str]
    leftovers: list[Leftover] = dataclasses.field(default_factory=list)
    #: None if a finding was raised, since the ranks may then have left their usual order.
    history: AccessHistory | None = None
    host: str = ""
    #: Messages or collectives remain that would disturb a later test.
    is_dirty: bool = False
    has_half_a_collective: bool = False

    def to_text(self) -> str:
        """As text that JSON can carry."""
        return base64.b64encode(pickle.dumps(self)).decode()

    @staticmethod
    def from_text(text: str) -> Ending:
        ending: Ending = pickle.loads(base64.b64decode(text))
        return ending


def judge(endings: Mapping[int, Ending]) -> tuple[list[Finding], list[str]]:
    """The test's findings, and the lines that say what could not be checked."""
    in_order = [endings[rank] for rank in sorted(endings)]
    findings = list(dict.fromkeys(each for ending in in_order for each in ending.findings))
    findings += left_behind(each for ending in in_order for each in ending.leftovers)
    blind_spots = [line for ending in in_order for line in ending.blind_spots]
    histories = {rank: each.history for rank, each in endings.items() if each.history}
    if len(histories) == len(endings) and any(h.accesses or h.changes for h in histories.values()):
        rules = "[rma-conflict] and [file-conflict] were not fully checked"
        if len({ending.host for ending in in_order}) > 1:
            blind_spots.append(f"{rules}: ranks on several hosts have no clock in common")
        else:
            findings += conflicts.in_histories(histories)
            findings += filter(None, [conflicts.outside_attached(histories)])
        if any(history.full_at != NEVER for history in histories.values()):
            blind_spots.append(f"{rules}: only a rank's first {MAX_ENTRIES:,} steps are kept")
    return [each for each in findings if not is_ignored(each.rule)], list(
        dict.fromkeys(blind_spots)
    )
