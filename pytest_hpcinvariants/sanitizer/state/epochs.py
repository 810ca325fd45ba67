"""The epochs that one rank has open on one window. Ranks here are the window's own."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from pytest_hpcinvariants.sanitizer.state.history import Access
from pytest_hpcinvariants.sanitizer.state.records import Caller

#: In place of a target, for `Lock_all`.
ALL = None


class Opening(NamedTuple):
    """The call that opened an epoch, and the wider fixture in which that was."""

    call: Caller
    fixture: object


class HeldLock(NamedTuple):
    """A passive-target epoch. Under `MODE_NOCHECK` it keeps no other rank out."""

    opening: Opening
    is_exclusive: bool
    is_checked: bool


@dataclasses.dataclass
class Epochs:
    """Plain data for the rule `rma-epoch`, which the handlers keep up to date."""

    locks: dict[int | None, HeldLock] = dataclasses.field(default_factory=dict)
    #: The `Start` that is open, and for each of its targets whether that promised `MODE_NOPUT`.
    start: Opening | None = None
    targets: dict[int, bool] = dataclasses.field(default_factory=dict)
    post: Opening | None = None
    origins: tuple[int, ...] = ()
    #: The last fence, unless it had `MODE_NOSUCCEED` or an epoch of another kind came after it.
    fence: Caller | None = None
    promised_no_put: bool = False
    #: The first one-sided call since that fence, and by target what all of them touch.
    fenced_call: Opening | None = None
    fenced: dict[int, list[Access]] = dataclasses.field(default_factory=dict)

    def is_passive(self, target: int) -> bool:
        return target in self.locks or ALL in self.locks

    def unclosed(self) -> list[tuple[Opening, str]]:
        """Each open epoch, and the call that would close it."""
        locks = [(v.opening, "Unlock_all" if k is ALL else "Unlock") for k, v in self.locks.items()]
        others = [(self.start, "Complete"), (self.post, "Wait"), (self.fenced_call, "Fence")]
        return locks + [(opening, closer) for opening, closer in others if opening]
