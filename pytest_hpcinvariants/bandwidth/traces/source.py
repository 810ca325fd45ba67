"""What a format's reader is given, and what it yields."""

from __future__ import annotations

import codecs
import functools
import gzip
import io
import os
import zlib
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from pytest_hpcinvariants.units import format_size, parse_duration

#: For the file, and for what a gzipped file unpacks to.
MAX_BYTES = 256 * 2**20
COLUMNS = ("start", "end", "duration", "bytes", "direction", "rank", "name")

_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet: save it as CSV",
    b"\xfd7zXZ": "packed with xz: unpack it, or use gzip",
    b"BZh9": "packed with bzip2: unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "packed with zstd: unpack it, or use gzip",
}


class Row(NamedTuple):
    """One transfer, in seconds and bytes. `place` is a line number, or words that locate it."""

    start: float
    end: float
    nbytes: float
    place: int | str
    direction: str | None = None
    rank: int | str | None = None
    name: str | None = None
    #: For a row that is no traffic of its own: the selector that must ask for it.
    only_by: str | None = None


class TraceFile:
    """A file's content and the user's options. A reader may set `resolution` and `origin`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        columns: Mapping[str, str],
        time_unit: str | None,
        decimal: str | None,
    ) -> None:
        for column in columns:
            if column not in COLUMNS:
                raise ValueError(f"columns has the key {column!r}: use {', '.join(COLUMNS)}")
        if decimal not in (None, ".", ","):
            raise ValueError(f'decimal={decimal!r} is not "." or ","')
        self.path = Path(path)
        self.name = self.path.name
        self.columns = columns
        self.time_unit = None if time_unit is None else _seconds_in(time_unit)
        self.decimal = decimal
        self.resolution = 0.0
        self.origin = Fraction(0)
        self.content = self._load()

    @functools.cached_property
    def text(self) -> str:
        """The content as text, with every kind of line end made a newline."""
        for magic, problem in _FOREIGN.items():
            if self.content.startswith(magic):
                raise self.error(f"it is {problem}")
        try:
            text = self.content.decode(_encoding(self.content))
        except UnicodeDecodeError:
            # An old code page. Numbers and our column names read the same in all of them.
            text = self.content.decode("cp1252", errors="replace")
        if (nul := text.find("\0")) >= 0:
            raise self.error("it holds binary data, not text", text.count("\n", 0, nul) + 1)
        return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

    def error(self, cause: str, place: int | str | None = None) -> ValueError:
        where = (
            "" if place is None else f", line {place}" if isinstance(place, int) else f", {place}"
        )
        return ValueError(f"{self.path}{where}: {cause}")

    def limit_size(self, size: int, verb: str) -> None:
        if size > MAX_BYTES:
            limit = format_size(MAX_BYTES)
            raise self.error(
                f"it {verb} more than {limit}, the limit for a trace: split or filter it"
            )

    def _load(self) -> bytes:
        with self.path.open("rb") as stream:
            # A pipe has no size, so the read is bounded too.
            self.limit_size(os.fstat(stream.fileno()).st_size, "has")
            content = stream.read(MAX_BYTES + 1)
            self.limit_size(len(content), "has")
        if not content.startswith(b"\x1f\x8b"):
            return content
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(content)) as packed:
                # Measured before it is kept, so that refusing costs no memory.
                self.limit_size(packed.seek(MAX_BYTES + 1), "unpacks to")
                packed.seek(0)
                return packed.read()
        except (OSError, EOFError, zlib.error) as error:
            raise self.error(f"its gzip data is damaged or cut short ({error})") from None


def _seconds_in(unit: str) -> float:
    try:
        return parse_duration(f"1 {unit}")
    except ValueError:
        raise ValueError(f"time_unit={unit!r} is unknown: give ns, us, ms, s, min or h") from None


def _encoding(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-16-le" if content[1:4:2] == b"\0\0" else "utf-8"
