"""What the `deadline_race` fixture gives."""

from __future__ import annotations

from contextlib import AbstractContextManager

import pytest

from pytest_hpcinvariants.plugins.options import misuse
from pytest_hpcinvariants.races import InjectedDeadline
from pytest_hpcinvariants.races.origins import overriding
from pytest_hpcinvariants.races.record import Record
from pytest_hpcinvariants.races.scheduler import current


class DeadlineRace:
    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._actor = current()

    @property
    def injected(self) -> list[InjectedDeadline]:
        """The deadlines fired so far in this schedule, in order."""
        return list(self._record("injected").clock.injected)

    def raced(self) -> AbstractContextManager[None]:
        """Race the waits that begin inside the block, even those written in test code."""
        self._record("raced()")
        return overriding(raced=True)

    def guard(self) -> AbstractContextManager[None]:
        """Never race the waits that begin inside the block, whoever wrote them."""
        self._record("guard()")
        return overriding(raced=False)

    def _record(self, feature: str) -> Record:
        if self._actor is None:
            misuse(self._item, f"deadline_race.{feature} needs @pytest.mark.deadline_race")
        return self._actor.record
