"""Ready-made rules for the data of a `Layout`.

Any function `rule(data, write_id)` that returns what is wrong, or None, is a rule too.
"""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pytest_hpcinvariants.buffers.differences import describe_marked, shorten
from pytest_hpcinvariants.buffers.layouts import RuleFunction, require_count
from pytest_hpcinvariants.buffers.memory import Array, as_values
from pytest_hpcinvariants.findings import Severity

__all__ = ["length", "one_of", "within"]


@dataclasses.dataclass(frozen=True)
class BuiltInRule:
    """A rule with an id and a severity of its own."""

    id: str
    severity: Severity
    function: RuleFunction

    def __post_init__(self) -> None:
        if self.severity not in ("error", "warning"):
            raise ValueError(f'severity={self.severity!r} must be "error" or "warning"')

    def __call__(self, data: Array, write_id: float | None) -> str | None:
        return self.function(data, write_id)


def one_of(*values: float, severity: Severity = "error") -> RuleFunction:
    """Published data holds only these values, and until then (write id 0) only NaN.

    Layout("SHUTDOWN", size=1, write_id=True, rules=[rules.one_of(1.0)])
    """
    if not values or not all(isinstance(value, numbers.Real) for value in values):
        raise TypeError(f"one_of takes one or more numbers, as in one_of(0.0, 1.0), not {values}")
    listed = shorten(", ".join(map(str, values)))

    def rule(data: Array, write_id: float | None) -> str | None:
        blank = np.isnan(data)
        if write_id == 0:
            return describe_marked(~blank, "set, but write id 0 says none was published", data)
        if blank.all() and not (write_id is not None and write_id >= 1):
            return None
        allowed = np.array(values, data.dtype)
        wrong = ~(np.isin(data, allowed) | (blank & np.isnan(allowed).any()))
        return describe_marked(wrong, f"not one of {listed}", data)

    return BuiltInRule("one-of", severity, rule)


def within(
    lower: ArrayLike | None = None, upper: ArrayLike | None = None, *, severity: Severity = "error"
) -> RuleFunction:
    """`lower <= data <= upper`, where each bound is a number or has an item for each of the data.

        Layout("WEIGHTS", size=4, rules=[rules.within(lower=0, upper=1)])

    An array is read at each inspection, so a view of another buffer ties the two together.
    NaN, in the data or in such an array, is "not set yet" and is not judged here.
    """
    bounds = {k: v for k, v in {"lower": lower, "upper": upper}.items() if v is not None}
    if not bounds:
        raise TypeError("within needs lower=, upper= or both")
    for side, bound in bounds.items():
        if as_values(bound).dtype.kind not in "biuf":
            raise TypeError(f"within: {side}= must be a real number or an array of them")
        if np.isscalar(bound) and np.isnan(bound):
            raise ValueError(f"within: {side}=nan would allow anything: leave it out instead")
    if np.isscalar(lower) and np.isscalar(upper) and np.greater(lower, upper):
        raise ValueError(f"within: lower={lower!r} is above upper={upper!r}")

    def rule(data: Array, write_id: float | None) -> str | None:
        low, high = _bound(lower, -np.inf, data), _bound(upper, np.inf, data)
        problems = [
            describe_marked(low > high, "with a lower bound above the upper", low, high, joint=">"),
            describe_marked(data < low, "below the lower bound", data, low, joint="<"),
            describe_marked(data > high, "above the upper bound", data, high, joint=">"),
        ]
        return "\n".join(filter(None, problems)) or None

    return BuiltInRule("within", severity, rule)


def length(multiple_of: int, *, severity: Severity = "error") -> RuleFunction:
    """The number of items of data is a multiple of this one, such as the length of a record.

    Layout("PARTICLES", size=600, rules=[rules.length(multiple_of=6)])
    """
    require_count("multiple_of", multiple_of, least=1)

    def rule(data: Array, write_id: float | None) -> str | None:
        if len(data) % multiple_of == 0:
            return None
        return f"the data's length, {len(data):,}, is not a multiple of {multiple_of:,}"

    return BuiltInRule("length", severity, rule)


def _bound(bound: Any, default: float, data: Array) -> Array:
    values = as_values(default if bound is None else bound)
    if values.size not in (1, data.size):
        raise ValueError(f"a bound has {values.size:,} items, and the data has {data.size:,}")
    # In the data's precision, where a float32 0.1 is not above 0.1.
    with np.errstate(over="ignore"):
        return np.broadcast_to(values.astype(data.dtype).ravel(), data.shape)
