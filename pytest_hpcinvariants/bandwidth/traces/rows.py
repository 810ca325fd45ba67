"""What a format's reader returns: one file's rows, as columns, before any are selected."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_hpcinvariants.bandwidth.labels import Labels
from pytest_hpcinvariants.bandwidth.traces.source import TraceFile
from pytest_hpcinvariants.bandwidth.transfers import Transfers, first_problem
from pytest_hpcinvariants.bandwidth.windows import Floats
from pytest_hpcinvariants.findings import InvariantWarning
from pytest_hpcinvariants.wording import plural

Mask = NDArray[np.bool_]


class Row(NamedTuple):
    """One transfer in seconds and bytes, for a reader that finds them one at a time."""

    start: float
    end: float
    #: NaN if the file does not give it.
    nbytes: float
    #: Words that locate it in its file.
    place: str
    direction: Any = None
    rank: Any = None
    name: str | None = None
    #: For a row that is no traffic of its own: the field that must be selected by to get it.
    only_by: str | None = None


@dataclasses.dataclass
class Rows:
    """Times are seconds since `origin`. `places` have line numbers, or names that are words."""

    start: Floats
    end: Floats
    nbytes: Floats
    places: Labels
    #: Each row's direction, rank or name, as far as the file has them.
    fields: dict[str, Labels] = dataclasses.field(default_factory=dict)
    #: By field, the rows that are read only if the user selects by that field.
    only_by: dict[str, Mask] = dataclasses.field(default_factory=dict)
    resolution: float = 0.0
    origin: Fraction = Fraction(0)
    #: What a failure on these transfers should tell the user about the format.
    hints: tuple[str, ...] = ()

    @classmethod
    def of(cls, rows: Iterable[Row]) -> Rows:
        """Gather single rows into columns."""
        columns = list(zip(*rows, strict=True)) or [()] * len(Row._fields)
        start, end, nbytes = (np.array(column, dtype=float) for column in columns[:3])
        places, *values, only_by = columns[3:]
        fields = {
            field: Labels.of(None if value is None else str(value) for value in column)
            for field, column in zip(("direction", "rank", "name"), values, strict=True)
        }
        masks = {field: np.array([each == field for each in only_by], bool) for field in fields}
        return cls(start, end, nbytes, Labels.of(places), fields, masks)

    def to_transfers(self, file: TraceFile, chosen: Mask) -> Transfers:
        """The chosen rows, or the file's error for the first of them that is no transfer."""
        if (unsized := chosen & np.isnan(self.nbytes)).any():
            count, first = plural(int(unsized.sum()), "transfer"), self.places[unsized.argmax()]
            message = f"{file.path}: left out {count} with no size, from {first}"
            warnings.warn(message, InvariantWarning, stacklevel=3)
            chosen = chosen & ~unsized
        columns = self.start[chosen], self.end[chosen], self.nbytes[chosen]
        places = self.places.take(chosen)
        if found := first_problem(*columns):
            index, problem = found
            raise file.error(problem, int(places.lines[index]) or places[index])
        names = [f"{file.name}, {words}" if words else file.name for words in places.names]
        labels = dataclasses.replace(places, names=names)
        transfers = Transfers(
            *columns, resolution=self.resolution, labels=labels, origin=self.origin
        )
        transfers.hints = self.hints
        return transfers
