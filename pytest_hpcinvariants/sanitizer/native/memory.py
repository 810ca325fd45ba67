"""Reads and writes what a C call's pointers point to: integers, handles and statuses."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

# mpi4py shows a handle as an unsigned word, and MPICH's are negative ints.
_WORD = 2**64 - 1


class InvalidArgument(Exception):
    """An argument that MPI will refuse. The call then goes to MPI as it is, for MPI to say why."""


def wrapped(cls: type, handle: int) -> Any:
    """The mpi4py object for a C handle, as in `wrapped(MPI.Comm, 0x44000000)`. It is not null."""
    thing = cls.fromhandle(handle & _WORD) if handle else None  # type: ignore[attr-defined]
    if not thing:
        raise InvalidArgument
    return thing


def wrapped_unasked(cls: type, handle: int) -> Any:
    """Like `wrapped`, for a handle that may be null, or about which MPI must not be asked yet."""
    thing = cls()
    _handle_type(cls).from_address(MPI._addressof(thing)).value = handle
    return thing


def integers(address: int, length: int, c_type: Any = ctypes.c_int) -> list[int]:
    """The array at this address, as in `integers(counts, comm.size)`."""
    if length < 0 or (length and not address):
        raise InvalidArgument
    return (c_type * length).from_address(address)[:] if length else []


def write_integers(address: int, values: Sequence[int]) -> None:
    """Set an array of C ints, or a single one, as in `write_integers(flag, [1])`."""
    (ctypes.c_int * len(values)).from_address(address)[:] = list(values)


def handles(cls: type, address: int, length: int = 1) -> list[int]:
    """The array of handles at this address, as in `handles(MPI.Request, requests, count)`."""
    return integers(address, length, _handle_type(cls))


def write_handle(cls: type, address: int, handle: int, index: int = 0) -> None:
    """Set one handle of an array, as in `write_handle(MPI.Request, requests, null, 3)`."""
    c_type = _handle_type(cls)
    c_type.from_address(address + index * ctypes.sizeof(c_type)).value = handle


def handle_of(thing: Any) -> int:
    """The handle of an mpi4py object as C has it, so `wrapped(type(t), handle_of(t)) == t`."""
    return ctypes.c_ssize_t(MPI._handleof(thing)).value


def write_status(address: int, status: MPI.Status, index: int = 0, kept: int | None = None) -> None:
    """Copy a status into a C array of them, but for the int at the offset `kept`."""
    size = MPI._sizeof(MPI.Status)
    address += index * size
    before = [] if kept is None else integers(address + kept, 1)
    ctypes.memmove(address, MPI._addressof(status), size)
    write_integers(address + (kept or 0), before)


@functools.cache
def _handle_type(cls: type) -> Any:
    return ctypes.c_int if MPI._sizeof(cls) == ctypes.sizeof(ctypes.c_int) else ctypes.c_ssize_t
