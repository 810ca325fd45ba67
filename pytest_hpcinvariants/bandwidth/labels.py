"""Says where each transfer came from: a call site, or a line of a trace file.

A million transfers have few distinct sources, so each is kept once. That saves making a million
strings, and lets `volume` add up the bytes of each source with one array operation.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


@dataclasses.dataclass(frozen=True)
class Labels:
    """Transfer `i` came from `names[codes[i]]`, and from line `lines[i]` of that unless it is 0."""

    names: list[Any]
    codes: Indices
    lines: Indices

    @classmethod
    def of(cls, each: Iterable[Any]) -> Labels:
        """From one label for each transfer, as in `Labels.of(["a.py:3", "a.py:3", "b.py:9"])`."""
        known: dict[Any, int] = {}
        codes = np.array([known.setdefault(name, len(known)) for name in each], dtype=np.intp)
        return cls(list(known), codes, np.zeros_like(codes))

    @classmethod
    def of_lines(cls, name: Any, lines: Indices) -> Labels:
        """For transfers that all come from one file."""
        return cls([name], np.zeros_like(lines), lines)

    @classmethod
    def join(cls, parts: Sequence[Labels]) -> Labels:
        """The labels of several sets of transfers, one set after the other."""
        firsts = np.cumsum([0, *(len(part.names) for part in parts[:-1])])
        return cls(
            [name for part in parts for name in part.names],
            np.concatenate([part.codes + first for part, first in zip(parts, firsts, strict=True)]),
            np.concatenate([part.lines for part in parts]),
        )

    def __getitem__(self, index: Any) -> Any:
        name, line = self.names[self.codes[index]], self.lines[index]
        return f"{name}:{line}" if line else name

    def take(self, chosen: NDArray[Any]) -> Labels:
        """The labels at these positions, or where this mask is true."""
        return Labels(self.names, self.codes[chosen], self.lines[chosen])
