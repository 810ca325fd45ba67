"""Finds the library and the offset from which a C call came."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

from pytest_hpcinvariants.sanitizer.native.c_call import Library
from pytest_hpcinvariants.sanitizer.native.library import address_of

_MAX_FRAMES = 256


@functools.cache
def place_of(library: Library, return_address: int) -> tuple[str, int]:
    """The file and the offset to give to addr2line, such as `("/opt/lib/libpetsc.so", 0x4f2a)`."""
    address = return_address - 1  # within the call, not after it
    return locate(library, address) or ("code made at run time", address)


def locate(library: Library, address: int) -> tuple[str, int] | None:
    """The file that is loaded at this address, and the offset in it. None if there is none."""
    offset = ctypes.c_ssize_t()
    prototype = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)
    path = prototype(("hpc_locate", library.dll))(address, ctypes.byref(offset))
    if path is None:
        return None
    return str(Path(os.fsdecode(path) or "/proc/self/exe").resolve()), offset.value


@functools.cache
def is_part_of_mpi(path: str) -> bool:
    """Open MPI's plugins call the public functions, in the middle of a call that we have seen."""
    return Path(path).name.startswith(("mca_", "libmca_"))


def own_library() -> str:
    """The path of our C library, in a program into which it was preloaded."""
    return os.fsdecode(_symbol_at(address_of(ctypes.CDLL(None).hpc_locate) or 0).path)


def failed_call(library: Library) -> tuple[str, tuple[str, int] | None]:
    """From inside an error handler: the function of MPI that the program called, and from where."""
    frames = (ctypes.c_ssize_t * _MAX_FRAMES)()
    count = ctypes.CDLL(None).backtrace(frames, _MAX_FRAMES)
    name, place = "MPI", None
    for address in reversed(frames[:count]):
        if Path(place_of(library, address)[0]).name.startswith(("libmpi", "pmpi-")):
            name = (_symbol_at(address).name or b"").decode().removeprefix("P") or name
            break
        place = place_of(library, address)
    return name, place


class _Symbol(ctypes.Structure):
    """C's `Dl_info`."""

    _fields_ = (
        ("path", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def _symbol_at(address: int) -> _Symbol:
    symbol = _Symbol()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(symbol))
    return symbol
