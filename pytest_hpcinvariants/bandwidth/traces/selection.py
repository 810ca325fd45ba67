"""Chooses a trace's rows by direction, rank and name, and says what there is if none match."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np

from pytest_hpcinvariants.bandwidth.traces.rows import Mask, Rows

_LISTED = 10


class Selection:
    """What one call of `read_trace` asks for, as in `Selection(direction="write", rank=[0, 1])`."""

    def __init__(self, **given: Any) -> None:
        self._wanted = {key: _choices(value) for key, value in given.items() if value is not None}
        self._present: dict[str, set[str]] = {field: set() for field in self._wanted}
        self.fields = frozenset(self._wanted)

    def choose(self, rows: Rows) -> Mask:
        """Which of a file's rows are wanted."""
        chosen = np.ones(len(rows.start), bool)
        for field, mask in rows.only_by.items():
            if field not in self._wanted:
                chosen &= ~mask
        for field in self._wanted:
            if field not in rows.fields:
                return np.zeros_like(chosen)
            values = rows.fields[field]
            self._present[field].update(each for each in values.names if each is not None)
            matching = np.array([self._matches(field, each) for each in values.names], bool)
            chosen &= matching[values.codes]
        return chosen

    def why_empty(self) -> str:
        """For a trace in which nothing was chosen."""
        facts = [_describe(field, values) for field, values in self._present.items()]
        return (
            f"no transfer matches the selection: {'; '.join(facts)}"
            if facts
            else "it holds no transfer"
        )

    def _matches(self, field: str, value: str | None) -> bool:
        if value is None:
            return False
        text, choices = _plain(value), self._wanted[field]
        return any(part in text for part in choices) if field == "name" else text in choices


def _choices(value: Any) -> set[str]:
    several = isinstance(value, Collection) and not isinstance(value, str)
    return {_plain(str(choice)) for choice in (value if several else [value])}


def _plain(text: str) -> str:
    """Without the differences that typing and re-saving make, such as "Write." and "3.0"."""
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    return re.sub(r"^(\d+)[.,]0*$|^([^\W\d]+)\.$", r"\1\2", text)


def _describe(field: str, values: set[str]) -> str:
    if not values:
        return f"none has a {field}"
    listed = ", ".join(map(repr, sorted(values)[:_LISTED]))
    return f"its {field}s are {listed}{', ...' if len(values) > _LISTED else ''}"
