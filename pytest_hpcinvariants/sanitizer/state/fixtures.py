"""Tells a leak from something that a fixture of wider scope is keeping for later."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Collection, Iterable

_MAX_OBJECTS_SEARCHED = 2_000_000
_SHARED_BY_ALL = (type, types.ModuleType, types.CodeType, types.FrameType)


class WiderFixtures:
    """What the fixtures that outlive the test made, or can still reach."""

    def __init__(self, fixtures: Collection[object]) -> None:
        self._fixtures = fixtures

    def keep(self, thing: object, made_in: object) -> bool:
        is_theirs = made_in is not None and any(made_in is each for each in self._fixtures)
        return is_theirs or self._reachable is None or id(thing) in self._reachable

    @functools.cached_property
    def _reachable(self) -> set[int] | None:
        """None if there is too much to search."""
        seen: set[int] = set()
        queue = list(self._fixtures)
        while queue and len(seen) < _MAX_OBJECTS_SEARCHED:
            thing = queue.pop()
            if id(thing) not in seen:
                seen.add(id(thing))
                queue += _parts(thing)
        return None if queue else seen


def _parts(thing: object) -> Iterable[object]:
    """Everything is reachable through modules, classes and pytest's own objects."""
    kind = type(thing)
    if kind is types.FunctionType:
        return thing.__closure__ or ()  # type: ignore[attr-defined]
    is_pytests = str(kind.__module__).startswith(("_pytest", "pluggy", "pytest_hpcinvariants"))
    return () if is_pytests or issubclass(kind, _SHARED_BY_ALL) else gc.get_referents(thing)
