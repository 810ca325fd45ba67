"""Finds the unit that a column's heading, an argument's name or a title speaks of.

Programs write `start_ms`, `BeginNs`, `elapsed_nanos` or `SizeMB`. If such a unit were overlooked,
times would be too long or sizes too small, and the trace would pass any ceiling.
"""

from __future__ import annotations

import re

_TIME = r"[pnum\u00b5\u03bc](?:s|secs?)|(?:pico|nano|micro|milli)(?:s|secs?|seconds?)"
_SIZE = (
    r"[kmgt]i?(?:b|bytes?|bits?)|(?:kilo|mega|giga|tera|kibi|mebi|gibi|tebi)(?:bytes?|bits?)|bits"
)
# Those that are not seconds and bytes. A count of ticks or blocks is found so that it is refused.
_OTHER = {
    False: re.compile(rf"{_TIME}|minutes|hours|ticks|cycles", re.IGNORECASE),
    True: re.compile(rf"{_SIZE}|sectors|blocks|pages", re.IGNORECASE),
}
_ANY = {
    False: re.compile(rf"{_TIME}|s|sec(?:ond)?s?", re.IGNORECASE),
    True: re.compile(rf"{_SIZE}|b|bytes", re.IGNORECASE),
}
_BRACKETS = re.compile(r"(.*?)\s*[(\[]\s*(?:in )?(.+?)\s*[)\]]")
_STEMS = r"\d|start|begin|end|stop|time|timestamp|duration|dur|latency|lat|elapsed|size"
_AFTER_A_STEM = "|".join(f"(?<={stem})" for stem in _STEMS.split("|"))
# After a separator, at a capital that is not the B of "MiB", or where words have run together.
_WORD_START = re.compile(
    r"[\W_]+|(?<=[a-z\d])(?<![KMGTkmgt]i)(?<!\bk)(?<!_k)(?=[A-Z])"
    rf"|(?i:(?:{_AFTER_A_STEM})(?=[kmgnu]i?(?:s|secs?|b|bytes)$))"
)
_IN_PROSE = re.compile(r'(?:^|\b[Ii]n\b|[(\[:=,;|"\t]) *([^\W\d_]+)\b(?!/)', re.MULTILINE)
_PREFIXES = {
    **{"pico": "p", "nano": "n", "micro": "u", "milli": "m"},
    **{"kilo": "k", "mega": "M", "giga": "G", "tera": "T"},
    **{"kibi": "Ki", "mebi": "Mi", "gibi": "Gi", "tebi": "Ti"},
}


def is_unit(word: str) -> bool:
    """True for a unit of time or of size."""
    return any(each.fullmatch(word) for each in _ANY.values())


def without_unit(heading: str, is_size: bool) -> str:
    """Give "start" for "start (ms)" or "startMs", but leave "start_offset" as it is."""
    if match := _BRACKETS.fullmatch(heading[:200]):
        return match[1]
    *name, last = _WORD_START.split(heading[:200])
    return " ".join(name).removesuffix(" in") if _ANY[is_size].fullmatch(last) else heading


def unit_in_name(name: str, is_size: bool) -> str | None:
    """The unit in the name of a size or of a time, as `units` spells it."""
    if match := _BRACKETS.fullmatch(name[:200]):
        return usual_spelling(match[2])
    words = _WORD_START.split(name[:200])
    if other := next(filter(_OTHER[is_size].fullmatch, reversed(words)), None):
        return usual_spelling(other)
    # The k of "size_k" is given too, and then refused: it does not say whether it is 1,000.
    is_last = _ANY[is_size].fullmatch(words[-1]) or (is_size and words[-1].lower() in [*"kmg"])
    return words[-1] if len(words) > 1 and is_last else None


def unit_in_prose(text: str, is_size: bool) -> str | None:
    """The "ms" of "all times in ms" or "unit: ms", but not of "took 20 ms". Never s or B."""
    words = (word for word in _IN_PROSE.findall(text) if word not in ("US", "MS"))
    return next(filter(_ANY[is_size].fullmatch, filter(_OTHER[is_size].fullmatch, words)), None)


def usual_spelling(unit: str) -> str:
    """Give "ms" for "millis" or "msecs", and "Mbytes" for "megabytes"."""
    for prefix, letters in _PREFIXES.items():
        if unit.lower().startswith(prefix):
            unit = letters + unit[len(prefix) :]
    return re.sub(r"(?i)^(.)sec(ond)?s?$", r"\1s", unit)
