"""Turns the stacks that the preloaded library logs into the lines of source that waited."""

from __future__ import annotations

import collections
import dataclasses
import re
import subprocess
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_hpcinvariants.frames import format_location

# Code that waits on its caller's behalf, known by its module, its mangled name or its file.
_RUNTIME_MODULE = re.compile(r"/lib(stdc\+\+|c\+\+|[atm]san|clang_rt|boost_thread)[^/]*$")
_RUNTIME_FUNCTION = re.compile(r"_ZN?K?(St|9__gnu_cxx|5boost)|(_ZL\d+)?__gthread_")
_RUNTIME_FILE = re.compile(r"/include/(.*/)?(c\+\+|boost)/")
_SOURCE_LINE = re.compile(r"([^?].*):([1-9]\d*)( \(discriminator \d+\))?")
_ADDR2LINE_SECONDS = 120


class ReturnAddress(NamedTuple):
    id: int
    offset: int
    module: str


class SourceLine(NamedTuple):
    mangled: str = "??"
    function: str = "??"
    file: str = ""
    line: int = 0


@dataclasses.dataclass
class CallSite:
    """A line that waits. The compiler may have made several copies of it."""

    key: int
    description: str
    location: str | None
    frame_ids: list[int] = dataclasses.field(default_factory=list)
    #: The most times that it was woken in one run.
    woken: int = 0
    #: Whether the line waits by way of the C++ library.
    uses_cxx_library: bool = False


class CallSites:
    def __init__(self, folder: Path) -> None:
        #: In the order in which they were first woken.
        self.by_key: dict[int, CallSite] = {}
        #: Those whose deadline is too far off to be meant.
        self.endless: set[int] = set()
        #: The kinds of timed wait that the program made and that are not raced.
        self.unraced: set[str] = set()
        self._folder = folder
        self._symbols: dict[ReturnAddress, list[SourceLine]] = {}

    def learn(self, log: Iterable[str]) -> None:
        """Take in the log of a run in which nothing was injected."""
        stacks = []
        for line, times in collections.Counter(log).items():
            if line.startswith("unraced "):
                self.unraced.add(line.removeprefix("unraced "))
            kind, *fields = line.split("\t")
            parts = (field.split(" ", 2) for field in fields)
            if stack := [
                ReturnAddress(int(id, 16), int(at, 16), module) for id, at, module in parts
            ]:
                stacks.append((kind, stack, times))
        self._look_up({frame for _, stack, _ in stacks for frame in stack})
        woken: collections.Counter[int] = collections.Counter()
        for kind, stack, times in stacks:
            frame, symbol = self._caller(stack)
            site = _site(frame, symbol)
            if kind == "endless":
                self.endless.add(site.key)
                continue
            site = self.by_key.setdefault(site.key, site)
            site.uses_cxx_library |= self._symbols.get(stack[0], [None])[0] != symbol
            if frame.id not in site.frame_ids:
                site.frame_ids.append(frame.id)
            woken[site.key] += times
            site.woken = max(site.woken, woken[site.key])

    def _caller(self, stack: Sequence[ReturnAddress]) -> tuple[ReturnAddress, SourceLine]:
        """The innermost frame outside the C++ library, or the first if there are no symbols."""
        for frame in stack:
            for symbol in self._symbols.get(frame, ()):
                if not (
                    _RUNTIME_FUNCTION.match(symbol.mangled) or _RUNTIME_FILE.search(symbol.file)
                ):
                    return frame, symbol
        return stack[0], SourceLine()

    def _look_up(self, frames: set[ReturnAddress]) -> None:
        by_module = collections.defaultdict(list)
        for frame in frames - self._symbols.keys():
            if not _RUNTIME_MODULE.search(frame.module):
                by_module[frame.module].append(frame)
        for module, wanted in by_module.items():
            offsets = [frame.offset for frame in wanted]
            symbols = _symbols(self._folder / module, offsets)
            self._symbols.update({f: symbols.get(f.offset) or [SourceLine()] for f in wanted})


def _site(frame: ReturnAddress, symbol: SourceLine) -> CallSite:
    function = "" if symbol.function == "??" else f"in {symbol.function} "
    if symbol.file:
        location = format_location(symbol.file, symbol.line)
        name = f"{Path(symbol.file).name}:{symbol.line} {symbol.mangled}"
        return CallSite(_key(name), f"{function}at {location}", location)
    name = f"{Path(frame.module).name}+{frame.offset:#x}"
    return CallSite(_key(name), f"{function}at {name} (build with -g for its line)", None)


def _key(name: str) -> int:
    return zlib.crc32(name.encode(errors="backslashreplace"))


def _symbols(module: Path, offsets: Sequence[int]) -> dict[int, list[SourceLine]]:
    """For each offset its function, and those that this is inlined into."""
    mangled, readable = (_addr2line(module, offsets, *more) for more in ((), ("--demangle",)))
    symbols: dict[int, list[SourceLine]] = {}
    lines = zip(mangled, readable, strict=False)
    for name, function in lines:
        if name.startswith("0x"):
            chain = symbols[int(name, 16)] = []
        else:
            source = _SOURCE_LINE.fullmatch(next(lines, ("", ""))[0])
            file, line = (source[1], int(source[2])) if source else ("", 0)
            chain.append(SourceLine(name, _without_parameters(function), file, line))
    return symbols


def _without_parameters(function: str) -> str:
    return re.sub(r"\[abi:\w+\]|(?<!operator)\([^()]*\)( const)?$", "", function)


def _addr2line(module: Path, offsets: Sequence[int], *options: str) -> list[str]:
    try:
        result = subprocess.run(
            ["addr2line", "--addresses", "--functions", "--inlines", *options, "-e", module],
            input="\n".join(map(hex, offsets)) + "\n",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ADDR2LINE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return result.stdout.splitlines()
