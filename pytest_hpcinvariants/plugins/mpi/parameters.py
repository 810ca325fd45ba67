"""Parameters from a set must be the same on every rank.

One hash seed orders sets of strings alike. Classes, functions and plain objects hash by their
address, which differs among ranks, and pytest names such parameters only by their position.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Mapping

import pytest

_NAMED_BY_VALUE = (str, bytes, int, float, complex, type(None))


def order_sets(definition: pytest.Item) -> None:
    for mark in definition.iter_markers("parametrize"):
        if len(mark.args) > 1 and isinstance(mark.args[1], set | frozenset):
            values = sorted(mark.args[1], key=_describe)
            object.__setattr__(mark, "args", (mark.args[0], values, *mark.args[2:]))
        elif isinstance(mark.kwargs.get("argvalues"), set | frozenset):
            values = sorted(mark.kwargs["argvalues"], key=_describe)
            object.__setattr__(mark, "kwargs", {**mark.kwargs, "argvalues": values})


def fingerprint(item: pytest.Item) -> int | None:
    """For sets that we cannot order, such as a fixture's `params`, which pytest has copied."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    unnamed = tuple(value for value in values if not isinstance(value, _NAMED_BY_VALUE))
    return zlib.crc32(_describe(unnamed).encode(errors="replace")) if unnamed else None


def shuffled_keys(fingerprints: Iterable[Mapping[str, int]]) -> set[str]:
    """The tests of a function that has the same parameters on two ranks, in another order.

    A parameter that is merely different on each rank, such as its own slice of data, is fine.
    """
    first, *others = fingerprints
    shuffled = set()
    for other in others:
        differing: dict[str, list[str]] = {}
        for key, value in other.items():
            if first.get(key, value) != value:
                differing.setdefault(key.rpartition("[")[0], []).append(key)
        for keys in differing.values():
            if sorted(first[key] for key in keys) == sorted(other[key] for key in keys):
                shuffled.update(keys)
    return shuffled


def _describe(value: object, depth: int = 5) -> str:
    if isinstance(value, tuple) and depth:
        return f"({', '.join(_describe(each, depth - 1) for each in value)})"
    if type(value).__repr__ is object.__repr__ and depth:
        state = tuple(sorted(getattr(value, "__dict__", {}).items()))
        return type(value).__qualname__ + _describe(state, depth - 1)
    try:
        return re.sub(" at 0x[0-9a-f]+", "", repr(value))
    except Exception:
        return type(value).__qualname__
