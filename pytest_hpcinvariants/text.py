"""Turns a data file's bytes into text, for the readers of traces and of MLPerf results."""

from __future__ import annotations

import math
import re

# Latin-1 takes any bytes. Numbers and field names read the same in all the old code pages.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]


def decode(data: bytes) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or an old code page."""
    import charset_normalizer

    # A table of figures is not prose, so no reading is ruled out for looking untidy.
    readings = charset_normalizer.from_bytes(
        data, steps=1, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Almost any bytes are also valid UTF-16, but that reading of them has no digits.
    best = max(map(str, readings), key=lambda text: bool(re.search("[0-9]", text)))
    return best.lstrip("\ufeff")
