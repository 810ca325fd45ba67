"""The processor's watchpoints, which tell whether this thread has read or written a byte.

Linux lends four to each thread through `perf_event_open`. No signal is involved: the kernel writes
down where each of the first hits was made, and we read that afterwards.
"""

from __future__ import annotations

import ctypes
import fcntl
import functools
import mmap
import os
import platform
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

COUNT = 4
_MAX_HITS = 16

# From linux/perf_event.h and linux/hw_breakpoint.h.
_SYS_PERF_EVENT_OPEN, _CLOSE_ON_EXEC, _ENABLE_FOR_HITS = 298, 8, 0x2402
_BREAKPOINT, _READ_OR_WRITE = 5, 3
_SAMPLE_ADDRESS_AND_STACK = 1 | 1 << 13
_DISABLED_AND_USER_ONLY = 1 | 1 << 5 | 1 << 6
_ATTRIBUTES = struct.Struct("II8xQQ8xQ4xIQQ16xI4x")
_EVERY_HIT, _WATCHED_BYTES, _STACK_BYTES = 1, 1, 8
_HEAD_OFFSET, _IS_SAMPLE = 1024, 9
#: A record's kind and size. A sample has the next instruction's address, and the top of the stack.
_HEADER, _SAMPLE = struct.Struct("I2xH"), struct.Struct("8xQ8xQ")

# An AVX-512 instruction with a mask, or AVX's masked move, among the bytes before an address.
_NO_MASK = re.escape(bytes(range(0, 256, 8)))
_MASKED = re.compile(rb"\x62..[^%s]..|\xc4..[\x2c\x2d\x8c]." % _NO_MASK, re.DOTALL)
_LONGEST_INSTRUCTION = 12
_MEMMOVE_BYTES = 1024

_libc = ctypes.CDLL(None, use_errno=True)
_MEMMOVE = ctypes.cast(_libc.memmove, ctypes.c_void_p).value or 0


class Hit(NamedTuple):
    """An instruction that used the byte. For `memmove` it is the one that called that."""

    #: The address of the instruction after it.
    code: int
    is_copy: bool


class Watchpoint:
    """Watches one byte until `close`. Raises `OSError` if the system does not allow that."""

    def __init__(self, address: int) -> None:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise OSError(0, "only Linux on x86-64 has them")
        attributes = _ATTRIBUTES.pack(
            *(_BREAKPOINT, _ATTRIBUTES.size, _EVERY_HIT, _SAMPLE_ADDRESS_AND_STACK),
            *(_DISABLED_AND_USER_ONLY, _READ_OR_WRITE, address, _WATCHED_BYTES, _STACK_BYTES),
        )
        this_thread_on_any_processor = map(ctypes.c_long, (0, -1, -1, _CLOSE_ON_EXEC))
        descriptor = _libc.syscall(_SYS_PERF_EVENT_OPEN, attributes, *this_thread_on_any_processor)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            self._records = mmap.mmap(descriptor, 2 * mmap.PAGESIZE)
            fcntl.ioctl(descriptor, _ENABLE_FOR_HITS, _MAX_HITS)
        finally:
            os.close(descriptor)

    def close(self) -> list[Hit]:
        """Leaves out instructions with a mask, since the byte may have been masked off."""
        with self._records as records:
            (length,) = struct.unpack_from("Q", records, _HEAD_OFFSET)
            samples = dict(_samples(records[mmap.PAGESIZE :][:length]))
        return [
            Hit(caller, True) if 0 <= code - _MEMMOVE < _MEMMOVE_BYTES else Hit(code, False)
            for code, caller in samples.items()
            if file_at(code) and not _may_have_a_mask(code)
        ]


def _samples(records: bytes) -> Iterator[tuple[int, int]]:
    while records:
        kind, size = _HEADER.unpack_from(records)
        if kind == _IS_SAMPLE:
            yield _SAMPLE.unpack_from(records)
        records = records[size:]


def _may_have_a_mask(code: int) -> bool:
    return bool(_MASKED.search(ctypes.string_at(code - _LONGEST_INSTRUCTION, _LONGEST_INSTRUCTION)))


@functools.lru_cache(maxsize=1024)
def file_at(code: int) -> str:
    """The library or executable that has this code. Empty if it was made at run time."""
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        span, _, _, _, _, *path = line.split(maxsplit=5)
        low, high = (int(each, 16) for each in span.split("-"))
        if low + _LONGEST_INSTRUCTION <= code < high:
            return "".join(path)
    return ""
