"""Turns a data file's bytes into text, for the readers of traces and of MLPerf results."""

from __future__ import annotations

import json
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


def describe_json_error(error: json.JSONDecodeError) -> str:
    """Where in its line the parser stopped, and what stands there."""
    before = error.doc[max(error.pos - 30, 0) : error.pos]
    excerpt = " ".join((before + error.doc[error.pos : error.pos + 30]).split())
    if error.doc.startswith(("//", "/*", "```"), error.pos):
        return f"at {excerpt!r}: JSON has no comments and no code fences, so take that out"
    if (
        before.rstrip().endswith(",") and error.doc.startswith(("]", "}"), error.pos)
    ) or "trailing" in error.msg:
        return f"at {excerpt!r}: JSON allows no comma after the last item"
    return f"at column {error.colno}, {excerpt!r} ({error.msg})"
