"""Reads from a program's debugging information where its variables lie, and what they hold.

It reads what `readelf` prints. Whatever is not plain is left out, such as an array whose length is
known only at run time, and the locals of optimized code, which may share their memory.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

#: Each rank reads the file anew, which takes about a second at this size.
MAX_FILE_BYTES = 2 << 20
_LINE = re.compile(r"^ *<(\d+)><(\w+)>:.*\(DW_TAG_(\w+)\)|^ *<\w+> +DW_AT_(\w+) *: (.*)", re.M)
_LOCATION = re.compile(r"\(DW_OP_(addr|fbreg): (-?\w+)\)$")
_OPTIMIZED = re.compile(r" -O(?!0)")
_NUMPY_KINDS = {"(signed)": "i", "(unsigned)": "u", "(float)": "f"}
_ALIASES = ("typedef", "const_type", "volatile_type")


class Variable(NamedTuple):
    """`static int a[4]` is `Variable(0x4010, 16, "i4", None)`. A struct holds bytes, "u1"."""

    #: Its offset in the file's memory, or for a local from its frame's base.
    start: int
    size: int
    dtype: str
    #: For a local: the offsets of the code in which it exists.
    scope: range | None


@dataclasses.dataclass
class _Entry:
    tag: str
    attributes: dict[str, str] = dataclasses.field(default_factory=dict)
    children: list[_Entry] = dataclasses.field(default_factory=list)

    def number(self, name: str) -> int:
        """Raises `KeyError` or `ValueError` unless it is there, and a constant."""
        return int(self.attributes[name], 0)


@functools.cache
def variables_in(path: str) -> list[Variable]:
    """Those of an executable or a library. There are none if it was built without `-g`."""
    units, by_offset = _parse(_dump(Path(path)))
    return [
        variable
        for unit in units
        if "Fortran" not in unit.attributes.get("language", "")
        for variable in _variables(unit, None, by_offset)
        if variable.scope is None or not _OPTIMIZED.search(unit.attributes.get("producer", " -O"))
    ]


def _dump(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES or b".debug_info" not in path.read_bytes():
            return ""
        command = ["readelf", "--debug-dump=info", str(path)]
        plain = {"PATH": os.environ.get("PATH", os.defpath)}  # no locale, and nothing preloaded
        return subprocess.run(command, env=plain, capture_output=True).stdout.decode("latin-1")
    except OSError:
        return ""


def _parse(text: str) -> tuple[list[_Entry], dict[str, _Entry]]:
    """The compilation units, and every entry under the name by which others refer to it."""
    path, by_offset = [_Entry("file")], {}
    for depth, offset, tag, name, value in _LINE.findall(text):
        if tag:
            entry = by_offset[f"<0x{offset}>"] = _Entry(tag)
            path[int(depth)].children.append(entry)
            path[int(depth) + 1 :] = [entry]
        else:
            path[-1].attributes[name] = value.strip()
    return path[0].children, by_offset


def _variables(parent: _Entry, scope: range | None, types: dict[str, _Entry]) -> Iterator[Variable]:
    for entry in parent.children:
        try:
            if entry.tag in ("variable", "formal_parameter"):
                location = _LOCATION.search(entry.attributes["location"])
                if location and location[1] == "addr":
                    yield Variable(int(location[2], 16), *_layout(entry, types), None)
                elif location and scope:
                    yield Variable(int(location[2]), *_layout(entry, types), scope)
            elif entry.children:
                yield from _variables(entry, _scope(entry, scope), types)
        except (KeyError, ValueError):
            continue


def _scope(entry: _Entry, outer: range | None) -> range | None:
    """None unless this is a block or a function whose locals count from the frame's base."""
    is_function = "DW_OP_call_frame_cfa" in entry.attributes.get("frame_base", "")
    if "low_pc" not in entry.attributes or not (is_function or (outer and "block" in entry.tag)):
        return None
    return range(entry.number("low_pc"), entry.number("low_pc") + entry.number("high_pc"))


def _layout(entry: _Entry, types: dict[str, _Entry]) -> tuple[int, str]:
    """The size and the dtype of what has the entry's type."""
    kind = types[entry.attributes["type"]]
    if kind.tag in _ALIASES:
        return _layout(kind, types)
    if kind.tag == "array_type":
        size, dtype = _layout(kind, types)
        for axis in kind.children:
            has_count = "count" in axis.attributes
            size *= axis.number("count") if has_count else axis.number("upper_bound") + 1
        return size, dtype
    size = kind.number("byte_size")
    letter = _NUMPY_KINDS.get(kind.attributes.get("encoding", "").partition("\t")[2])
    is_number = kind.tag == "base_type" and letter and size in (2, 4, 8)
    return size, f"{letter}{size}" if is_number else "u1"
