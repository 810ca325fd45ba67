"""A layout says how a message buffer is divided and what it may hold.

It is only a description. `inspection` holds a buffer to it.
"""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_hpcinvariants.buffers.memory import Array

#: `rule(data, write_id)` returns what is wrong, or None.
RuleFunction = Callable[[Array, Any], str | None]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A buffer of floats: `size` items of data, a write id if asked for, then NaN padding.

        Layout(name="SHUTDOWN", size=1, write_id=True, pad_to=8, rules=[rules.one_of(1.0)])

    The write id counts the times that the data was published, from 0. The padding brings the
    length to a multiple of `pad_to` items. The data may hold no inf unless `allow_inf`, and once
    published no NaN unless `allow_nan`.
    """

    name: str
    size: int
    _: dataclasses.KW_ONLY
    write_id: bool = False
    pad_to: int = 1
    rules: Sequence[RuleFunction] = ()
    allow_nan: bool = False
    allow_inf: bool = False

    def __post_init__(self) -> None:
        require_count("size", self.size, least=0)
        require_count("pad_to", self.pad_to, least=1)
        if not isinstance(self.write_id, bool):
            raise TypeError(f"write_id={self.write_id!r} must be True or False")
        rules = (self.rules,) if callable(self.rules) else tuple(self.rules)
        for rule in rules:
            if not callable(rule):
                raise TypeError(f"{rule!r} in rules= is not a function rule(data, write_id)")
        object.__setattr__(self, "rules", rules)

    def allocate(self) -> Array:
        """A new float64 buffer in its initial state: NaN throughout, and write id 0.

        raw = SHUTDOWN.allocate()
        """
        raw = np.full(padded_length(self), np.nan)
        if self.write_id:
            raw[self.size] = 0.0
        return raw


def padding_start(layout: Layout) -> int:
    return layout.size + layout.write_id


def padded_length(layout: Layout) -> int:
    return -(-padding_start(layout) // layout.pad_to) * layout.pad_to


def require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}={value!r} must be an integer")
    if value < least:
        raise ValueError(f"{name}={value!r} must be at least {least}")
