"""Which tests come after this one, as far as the controller can know."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable, Hashable, Iterator

import pytest


class Schedule:
    """`kind_of` is equal for tests that share a pool."""

    def __init__(self, session: pytest.Session, kind_of: Callable[[pytest.Item], Hashable]) -> None:
        self._session = session
        self._kind_of = kind_of
        self._length = -1
        self._positions: dict[pytest.Item, int] = {}
        self._by_kind: dict[Hashable, list[int]] = {}

    def after(self, item: pytest.Item) -> pytest.Item | None:
        position = self._position(item) + 1
        return self._session.items[position] if position < self._length else None

    def is_followed(self, item: pytest.Item, next_item: pytest.Item | None) -> bool:
        """False under xdist, or another plugin that picks the tests as the run goes."""
        return not hasattr(self._session.config, "workerinput") and self.after(item) is next_item

    def later(self, item: pytest.Item, kind: Hashable) -> Iterator[pytest.Item]:
        return (self._session.items[position] for position in self.later_positions(item, kind))

    def later_positions(self, item: pytest.Item, kind: Hashable) -> Iterator[int]:
        own = self._position(item)
        positions = self._by_kind.get(kind, [])
        return (positions[i] for i in range(bisect.bisect_right(positions, own), len(positions)))

    def _position(self, item: pytest.Item) -> int:
        items = self._session.items
        if self._length != len(items):  # tests that only the ranks collect are added as we go
            self._length = len(items)
            self._positions = {each: position for position, each in enumerate(items)}
            self._by_kind = collections.defaultdict(list)
            for position, each in enumerate(items):
                self._by_kind[self._kind_of(each)].append(position)
        return self._positions.get(item, self._length)
