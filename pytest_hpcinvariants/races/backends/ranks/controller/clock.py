"""The one virtual clock of a schedule, and the deadlines that were injected into it.

Time passes by itself only when all ranks wait. A schedule injects a deadline in two ways: it
*expires* (the clock jumps to it), or a message is *late* (it is held while the deadline passes).
Injected time does not count against guards, the time limits in test code.
"""

from __future__ import annotations

from pytest_hpcinvariants.races.backends.ranks.controller.choices import NO, Choice, Past, Price
from pytest_hpcinvariants.races.runtime.deadlines import InjectedDeadline

#: A real wait ends a little after its deadline, and code relies on it: `while time() <= end`.
OVERSHOOT = 2_000

_MILLISECOND = 10**6


class SharedClock:
    """Nanoseconds since the schedule began, as of the last time that all ranks stood still."""

    def __init__(self, deadlines: int) -> None:
        self.now = 0
        self.order = 0
        #: How much of `now` was injected, which guards do not count.
        self.jumped = 0
        #: The choices that moved the clock. Whoever reads it depends on them.
        self.causes = 0
        self.injected: list[InjectedDeadline] = []
        #: The ranks whose deadlines those were, and whether any was in test code.
        self.injected_ranks: set[int] = set()
        self.injected_own = False
        self._most = deadlines

    @property
    def moment(self) -> Past:
        """What happens now comes after all else, though it need not depend on it."""
        return Past(0, self.order, self.now)

    @property
    def may_inject(self) -> bool:
        """Whether the marker's `deadlines` allow one more."""
        return len(self.injected) < self._most

    def advance(self, time: int, is_injected: bool) -> int:
        """Go on to `time`, and say by how much guards are postponed."""
        passed = max(0, time - self.now)
        self.now += passed
        self.jumped += passed * is_injected
        return passed * is_injected

    def inject(self, rank: int, location: str, choice: Choice, price: Price, came: bool) -> None:
        """List a deadline as injected. `came` says that what the rank waits for is there."""
        self.injected.append(InjectedDeadline(location, f"rank {rank}", came))
        self.injected_ranks.add(rank)
        self.injected_own |= price == "own deadline"
        choice.price = price


def jump_option(nanoseconds: int, is_guard: bool) -> int:
    """The option that makes the clock jump past a timeout of this length.

    It jumps the whole length, however much has passed, so that the option means the same in every
    schedule.
    """
    return 2 * ((nanoseconds + OVERSHOOT) // _MILLISECOND + 1) + is_guard


def read_jump(option: int) -> tuple[int, Price]:
    """How far an option of `jump_option` jumps, and at what price."""
    if option == NO:
        return 0, "free"
    return option // 2 * _MILLISECOND, "own deadline" if option % 2 else "deadline"
