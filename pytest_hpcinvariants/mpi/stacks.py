"""Turns faulthandler's dumps into the user's source lines."""

from __future__ import annotations

import linecache
import re
from typing import NamedTuple

from pytest_hpcinvariants.frames import format_location, is_runner_file

_FRAME = re.compile(r'\s+File "(.*)", line (\d+) in (.*)')
_THREAD = re.compile(r"(Current thread|Thread|Stack) .*\(most recent call first\):")
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_FATAL = re.compile(r"^Fatal Python error: (.*)", re.MULTILINE)
_MAX_FRAMES = 10
_MAX_THREADS = 3


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def fatal_error(dump: str) -> str | None:
    """Faulthandler's name for the signal that made it write, such as "Segmentation fault"."""
    match = _FATAL.search(dump)
    return match[1] if match else None


def user_threads(dump: str) -> list[list[Frame]]:
    """The user's frames of each thread that has some, oldest first, main thread first."""
    threads: list[list[Frame]] = []
    for line in dump.splitlines():
        if _THREAD.search(line):
            threads.append([])
        elif threads and (match := _FRAME.fullmatch(line)):
            frame = Frame(_unescape(match[1]), int(match[2]), _unescape(match[3]))
            if not is_runner_file(frame.file) and not frame.file.endswith("/bin/pytest"):
                threads[-1].insert(0, frame)
    # A rank may have been dumped twice, with the GIL and without it.
    distinct = dict.fromkeys(tuple(thread) for thread in reversed(threads) if thread)
    return [list(thread) for thread in distinct]


def format_stack(dump: str) -> str:
    lines = []
    threads = user_threads(dump)
    for index, frames in enumerate(threads[:_MAX_THREADS]):
        if index:
            lines.append("  and another thread:")
        for position, frame in enumerate(frames):
            if 2 <= position < len(frames) - _MAX_FRAMES + 2:
                lines += ["  ..."] * (position == 2)
                continue
            lines.append(f"  {format_location(frame.file, frame.line)}: in {frame.function}")
            if source := linecache.getline(frame.file, frame.line).strip():
                lines.append(f"      {source}")
    return "\n".join(lines)


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[match.lastindex or 0], 16)), text)
