"""Finished transfers, held as columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pytest_hpcinvariants.units import Quantity, parse_duration
from pytest_hpcinvariants.wording import plural

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


class Transfers:
    """Transfer `i` moved `nbytes[i]` bytes between `start[i]` and `end[i]` seconds.

    One number for `nbytes` serves all transfers. `resolution` is how much shorter than the truth
    the clock can make a span look. `labels` name the transfers in failures. Times count from
    `origin`, which keeps digits that a float would lose on a clock far from zero.
    """

    def __init__(
        self,
        start: ArrayLike,
        end: ArrayLike,
        nbytes: ArrayLike,
        *,
        resolution: Quantity = 0.0,
        labels: ArrayLike = "",
        origin: float | Fraction = 0,
    ) -> None:
        self.start = _column(start, "start")
        self.end = _column(end, "end")
        self.nbytes = _column(nbytes, "nbytes")
        if np.ndim(nbytes) == 0:
            self.nbytes = np.repeat(self.nbytes, len(self.start))
        if not len(self.start) == len(self.end) == len(self.nbytes):
            raise ValueError(
                f"start, end and nbytes have {len(self.start)}, {len(self.end)} and "
                f"{len(self.nbytes)} values: give one of each for every transfer"
            )
        self.resolution = parse_duration(resolution, "resolution")
        self.labels = np.broadcast_to(np.asarray(labels, dtype=object), self.start.shape)
        self.origin = Fraction(origin)

        finite = np.isfinite(self.start) & np.isfinite(self.end) & np.isfinite(self.nbytes)
        for i in np.flatnonzero(~finite | (self.end < self.start) | (self.nbytes < 0))[:1]:
            problem = problem_with(float(self.nbytes[i]), float(self.start[i]), float(self.end[i]))
            raise ValueError(f"transfer #{i}: {problem}")
        for times in (start, end):
            if isinstance(times, np.ndarray) and times.dtype == np.float32 and times.size:
                # Their rounding no longer shows once they are widened.
                self.resolution = max(self.resolution, float(np.spacing(abs(times).max())))

    def __len__(self) -> int:
        return len(self.start)

    def __repr__(self) -> str:
        return f"<Transfers: {plural(len(self), 'transfer')}, {self.nbytes.sum():,.0f} bytes>"


def problem_with(nbytes: float, start: float, end: float) -> str | None:
    """Say why these figures cannot be a transfer, if they cannot."""
    if 0 <= nbytes < math.inf and -math.inf < start <= end < math.inf:
        return None
    for name, value in (("nbytes", nbytes), ("start", start), ("end", end)):
        if not math.isfinite(value):
            return f"{name} is {'NaN' if math.isnan(value) else value}: give a finite number"
    if nbytes < 0:
        return f"the size is negative ({nbytes:g} bytes): give the number of bytes moved"
    return (
        f"the end ({end!r}) is before the start ({start!r}): "
        "give both as readings of one clock, not a duration"
    )


def concatenate(parts: Sequence[Transfers]) -> Transfers:
    """All the parts' transfers, with the coarsest of their resolutions."""
    parts = [part for part in parts if len(part)]
    if len(parts) < 2:
        return parts[0] if parts else Transfers([], [], [])
    origin = min(part.origin for part in parts)
    return Transfers(
        np.concatenate([part.start + float(part.origin - origin) for part in parts]),
        np.concatenate([part.end + float(part.origin - origin) for part in parts]),
        np.concatenate([part.nbytes for part in parts]),
        resolution=max(part.resolution for part in parts),
        labels=np.concatenate([part.labels for part in parts]),
        origin=origin,
    )


def _column(values: Any, name: str) -> Floats:
    try:
        # numpy would quietly turn a datetime64 into a count of its own unit.
        if np.asarray(values).dtype.kind in "mMc":
            raise TypeError(f"got {np.asarray(values).dtype}")
        column = np.array(values, dtype=np.float64, ndmin=1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold plain numbers, in seconds or bytes: {error}") from None
    if column.ndim != 1:
        raise ValueError(f"{name} has the shape {column.shape}: give one value a transfer")
    column.flags.writeable = False
    return column
