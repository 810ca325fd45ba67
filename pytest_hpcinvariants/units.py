"""Parses and prints sizes, rates and durations, such as "4 KiB", "25 Gbit/s" and "20 ms".

Every marker and option that takes a quantity reads it here. Inside the package they are plain
numbers of bytes and seconds.
"""

from __future__ import annotations

import datetime
import math
import numbers
import re
from collections.abc import Callable, Sequence

Quantity = float | str

_QUANTITY = re.compile(r"\s*([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S.*?)?\s*")
_DATA_UNIT = re.compile(r"(?:([kmgtpe])(i?))?(bytes?|bits?|b)", re.IGNORECASE)
_PER_SECOND = re.compile(r"(.+?)\s*(/\s*s(?:ec(?:ond)?)?|ps)", re.IGNORECASE)
_SECONDS = {
    "ps": 1e-12,
    **dict.fromkeys(["ns", "nsec", "nanoseconds"], 1e-9),
    **dict.fromkeys(["us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"], 1e-6),
    **dict.fromkeys(["usec", "microseconds"], 1e-6),
    **dict.fromkeys(["ms", "msec", "milliseconds"], 1e-3),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}


def parse_size(value: Quantity, name: str = "size") -> float:
    """Bytes, from a number or a string such as "4 KiB". `name` labels errors."""
    if type(value) is int and 0 <= value < 2**63:
        return float(value)  # Every recorded transfer comes by here.
    return _parse(value, name, 'a number of bytes or a string such as "4 KiB"', _size_factor)


def parse_rate(value: Quantity, name: str = "rate") -> float:
    """Bytes a second, from a number or a string such as "100 GiB/s" or "10Gbps"."""
    expected = 'a number of bytes a second or a string such as "100 GiB/s" or "25 Gbit/s"'
    return _parse(value, name, expected, _rate_factor)


def parse_duration(value: Quantity | datetime.timedelta, name: str = "duration") -> float:
    """Seconds, from a number, a timedelta or a string such as "20 ms" or "2 min"."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    expected = 'a number of seconds or a string such as "20 ms" (units: ns, us, ms, s, min, h)'
    return _parse(value, name, expected, lambda unit: _SECONDS.get(unit.lower()))


def unit_of(value: Quantity | None) -> str | None:
    """The unit as the user wrote it: "Gbps" for "10Gbps", and None for a bare number."""
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    return match[2] if match else None


def format_size(nbytes: float) -> str:
    """Give "512 B" or "6.00 GiB"."""
    if abs(nbytes) < 1024 and float(nbytes).is_integer():
        return f"{int(nbytes)} B"
    names = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]
    return _scaled(nbytes, [(name, 1024.0**power) for power, name in enumerate(names)])


def format_rate(bytes_a_second: float, unit: str | None = None, digits: int = 3) -> str:
    """Give "300 GiB/s", or the rate in the user's own `unit`, such as "10.8 Mbit/s"."""
    if unit is None:
        return f"{format_size(bytes_a_second)}/s"
    amount = bytes_a_second / parse_rate(f"1 {unit}")
    decimals = max(digits - 1 - math.floor(math.log10(amount or 1)), 0)
    number = f"{amount:,.{decimals}f}"
    return f"{number.rstrip('0').rstrip('.') if decimals else number} {unit}"


def format_duration(seconds: float) -> str:
    """Give "20.0 ms" or "1,234 s"."""
    if seconds == 0:
        return "0 s"
    return _scaled(seconds, [("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1.0)])


def _scaled(value: float, units: Sequence[tuple[str, float]]) -> str:
    """Three significant digits in the largest unit that fits."""
    name, factor = next((u for u in reversed(units) if abs(value) >= u[1]), units[0])
    scaled = value / factor
    decimals = 0 if abs(scaled) >= 99.95 else 1 if abs(scaled) >= 9.995 else 2
    return f"{scaled:,.{decimals}f} {name}"


def _parse(
    value: object, name: str, expected: str, factor_of: Callable[[str], float | None]
) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = float(value)
    elif isinstance(value, str):
        match = _QUANTITY.fullmatch(value)
        if match is None:
            raise ValueError(f"{name}={value!r} is not {expected}")
        try:
            factor = factor_of(match[2]) if match[2] else 1.0
        except ValueError as ambiguity:
            raise ValueError(f"{name}={value!r}: {ambiguity}") from None
        if factor is None:
            raise ValueError(f"{name}={value!r} has the unknown unit {match[2]!r}: give {expected}")
        amount = float(match[1].replace("_", "")) * factor
    else:
        raise TypeError(f"{name}={value!r} is not {expected}")
    if not math.isfinite(amount) or amount < 0:
        raise ValueError(f"{name}={value!r} must be finite and not negative")
    return amount


def _size_factor(unit: str, b_is_bit: bool = False) -> float | None:
    match = _DATA_UNIT.fullmatch(unit)
    if match is None:
        return None
    prefix, binary, base = (part or "" for part in match.groups())
    if base == "b" and not b_is_bit:
        raise ValueError(_bits_or_bytes(unit, prefix.upper() + binary.lower()))
    power = "kmgtpe".index(prefix.lower()) + 1 if prefix else 0
    scale = (1024.0 if binary else 1000.0) ** power
    return scale / 8 if base == "b" or base.lower().startswith("bit") else scale


def _rate_factor(unit: str) -> float | None:
    match = _PER_SECOND.fullmatch(unit)
    if match is None:
        return None
    data, per_second = match.groups()
    if per_second == "PS" and _DATA_UNIT.fullmatch(data) and data.endswith("B"):
        raise ValueError(_bits_or_bytes(unit, data[:-1]))
    # "Gbps" and a carefully cased "Gb/s" are bits; "gb/s" may be a careless "GB/s".
    is_bit = per_second == "ps" or re.fullmatch("[MGTPE]b", data) is not None
    return _size_factor(data, b_is_bit=is_bit)


def _bits_or_bytes(unit: str, prefix: str) -> str:
    return f"{unit!r} could mean bits or bytes: write {prefix}B for bytes or {prefix}bit for bits"
