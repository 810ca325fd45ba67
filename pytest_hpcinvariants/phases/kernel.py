"""Asks Linux how much of one open file is in the page cache, and has it drop those pages.

These are the system calls behind `page_cache`, which walks folders and words the findings.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import sys
from pathlib import Path

# A file is mapped this much at a time, so that any size needs 256 KiB for the answer.
_WINDOW = 1 << 30
_MAP_FAILED = ctypes.c_void_p(-1).value
_LOWEST_BIT = bytes(byte & 1 for byte in range(256))


def require_linux() -> None:
    if sys.platform != "linux":
        raise OSError(f"the page cache can be inspected only on Linux, not on {sys.platform}")


def cached_bytes(fd: int, size: int) -> int | None:
    """How much of the file is cached, or None if the kernel keeps that to itself. Reads nothing."""
    cached = 0
    for offset in range(0, size, _WINDOW):
        length = min(_WINDOW, size - offset)
        pages = _resident_pages(fd, offset, length)
        cached += pages.count(1) * mmap.PAGESIZE - pages[-1] * (-length % mmap.PAGESIZE)
    # For a file that we may not write, Linux calls every page cached: even one far past the end.
    if cached == size and _resident_pages(fd, (size // _WINDOW + 2) * _WINDOW, 1)[0]:
        return None
    return cached


def drop_pages(fd: int) -> None:
    try:
        os.fdatasync(fd)  # only clean pages can be dropped
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EROFS):  # read-only: nothing to write back
            raise
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def file_system_types() -> dict[int, str]:
    """The type of each mounted file system, by `st_dev`."""
    try:
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return {}
    types = {}
    for fields in (mount.split(b" ") for mount in mounts):
        major, minor = map(int, fields[2].split(b":"))
        types[os.makedev(major, minor)] = os.fsdecode(fields[fields.index(b"-") + 1])
    return types


def _resident_pages(fd: int, offset: int, length: int) -> bytes:
    """One byte a page: 1 if it is cached, else 0."""
    libc = _libc()
    # Python's own mmap neither gives the address of a read-only map nor maps past the end.
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, offset)
    if address == _MAP_FAILED:
        raise _last_error("mmap")
    try:
        answer = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
        if libc.mincore(address, length, answer) != 0:
            raise _last_error("mincore")
    finally:
        libc.munmap(address, length)
    return answer.raw.translate(_LOWEST_BIT)


def _last_error(call: str) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, f"cannot ask about the page cache ({call}: {os.strerror(code)})")


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = pointer
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_long]
    libc.mincore.argtypes = [pointer, size, pointer]
    libc.munmap.argtypes = [pointer, size]
    return libc
