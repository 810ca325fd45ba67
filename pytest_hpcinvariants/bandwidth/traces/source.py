"""Finds and opens trace files, for the formats' readers.

A file is unpacked and measured before anything in it is parsed, so that one which is over a
limit is refused at once, and in little memory.
"""

from __future__ import annotations

import functools
import gzip
import io
import os
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from pytest_hpcinvariants.text import decode
from pytest_hpcinvariants.units import format_size, parse_duration

#: For one file, and for what a gzipped file unpacks to.
MAX_BYTES = 256 * 2**20
#: For all the files of one call, before any selection.
MAX_ROWS = 10_000_000
#: The lines in which a table's header may stand, and which the limit on rows allows for.
HEADER_LINES = 100
COLUMNS = ("start", "end", "duration", "bytes", "direction", "rank", "name")

_FZ = "a log that fio has compressed: run `fio --inflate-log=FILE.log.fz > FILE.log`, and read that"
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet: save it as CSV",
    b"\xfd7zXZ": "packed with xz: unpack it, or use gzip",
    b"BZh9": "packed with bzip2: unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "packed with zstd: unpack it, or use gzip",
    b"SQLite format 3": "a database: export its transfers as CSV",
    b"x\x9c": _FZ,
}
_WILDCARD = re.compile(r"[*?\[]")

Pathlike = str | os.PathLike[str]


class ReadOptions:
    """What the user has said about the files. `selected_by` are the fields that will be needed."""

    def __init__(
        self,
        columns: Mapping[str, str],
        time_unit: str | None,
        decimal: str | None,
        selected_by: Collection[str],
    ) -> None:
        for column in columns:
            if column not in COLUMNS:
                raise ValueError(f"columns has the key {column!r}: use {', '.join(COLUMNS)}")
        if decimal not in (None, ".", ","):
            raise ValueError(f'decimal={decimal!r} is not "." or ","')
        self.columns, self.decimal, self.selected_by = columns, decimal, selected_by
        #: The seconds in one unit of a time column that names none.
        self.time_unit = None if time_unit is None else _seconds_in(time_unit)


class TraceFile:
    """One file's content. `name` labels its transfers, and it is one of `file_count` files."""

    def __init__(
        self, path: Path, name: str, options: ReadOptions, rows_before: int, file_count: int
    ) -> None:
        self.path, self.name, self.options, self.file_count = path, name, options, file_count
        self._rows_before = rows_before
        self.content = self._load()

    @functools.cached_property
    def opening(self) -> str:
        """The ASCII characters at the start, by which a format is known before the file is read."""
        return self.content[:4096].decode("ascii", errors="ignore").replace("\0", "")

    @functools.cached_property
    def text(self) -> str:
        """The content as text, with every kind of line end made a newline."""
        for magic, problem in _FOREIGN.items():
            if self.content.startswith(magic):
                raise self.error(f"it is {problem}")
        text = decode(self.content)
        if (nul := text.find("\0")) >= 0:
            raise self.error("it holds binary data, not text", text.count("\n", 0, nul) + 1)
        return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text

    def error(self, cause: str, place: int | str | None = None) -> ValueError:
        """The error to raise. `place` is a line number, or words that locate the cause."""
        where = f", line {place}" if isinstance(place, int) else f", {place}" if place else ""
        return ValueError(f"{self.path}{where}: {cause}")

    def limit_size(self, size: int, verb: str) -> None:
        """Refuse the file if it has, or unpacks to, too many bytes."""
        if size > MAX_BYTES:
            limit = format_size(MAX_BYTES)
            raise self.error(
                f"it {verb} more than {limit}, the limit for a trace: split or filter it"
            )

    def limit_rows(self, count: int) -> None:
        """Refuse the file if it has too many rows, together with those read before it."""
        if self._rows_before + count > MAX_ROWS:
            subject = "with the files before it, it has" if self._rows_before else "it has"
            raise self.error(
                f"{subject} more than {MAX_ROWS:,} transfers or lines, the limit for a trace: "
                "split or filter it"
            )

    def limit_lines(self) -> None:
        """For a format with one row a line: apply the limit on rows before parsing any."""
        self.limit_rows(max(map(self.content.count, (b"\n", b"\r"))) - HEADER_LINES)

    def _load(self) -> bytes:
        if self.path.suffix.lower() == ".fz" and self.path.exists():
            raise self.error(f"it is {_FZ}")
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


def find_files(given: Pathlike | Sequence[Pathlike]) -> dict[str, Path]:
    """The files that paths and patterns stand for, by the shortest names that tell them apart."""
    patterns = [given] if isinstance(given, str | os.PathLike) else given
    paths = list(dict.fromkeys(path for each in patterns for path in _matches(Path(each))))
    if not paths:
        raise ValueError("the list of trace files is empty")
    by_name = {path.name: path for path in paths}
    return by_name if len(by_name) == len(paths) else {str(path): path for path in paths}


def _matches(path: Path) -> list[Path]:
    if path.exists() or not _WILDCARD.search(str(path)):
        return [path]
    # A folder that exists is meant as written, even if it is called "run [2]".
    folder = next(parent for parent in path.parents if parent.exists())
    found = sorted(each for each in folder.glob(str(path.relative_to(folder))) if each.is_file())
    if not found:
        raise FileNotFoundError(f"no file matches {path}")
    return found


def _seconds_in(unit: str) -> float:
    try:
        return parse_duration(f"1 {unit}")
    except ValueError:
        raise ValueError(
            f"time_unit={unit!r} is unknown: give ns, us, ms, s, min, h or d"
        ) from None
