"""Finds the C variable that a buffer lies in, so that the rules know its length and its type."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from pytest_hpcinvariants.sanitizer.native import callers
from pytest_hpcinvariants.sanitizer.native.c_call import Library
from pytest_hpcinvariants.sanitizer.native.debug_info import Variable, variables_in


def array_at(library: Library, address: int) -> NDArray[np.generic] | None:
    """The rest of the local or global variable from this address on. None on the heap."""
    frame = (ctypes.c_ssize_t * 3)(address)  # the address sought, the frame's code and its base
    library.dll.hpc_find_frame(frame)
    _, code, base = frame
    found = _local(library, code, address - base) if code else _global(library, address)
    if found is None:
        return None
    length, dtype = found
    is_aligned = length % np.dtype(dtype).itemsize == 0
    memory: Any = MPI.buffer.fromaddress(address, length)
    return np.frombuffer(memory, dtype if is_aligned else "u1")


@functools.lru_cache(maxsize=4096)
def _local(library: Library, code: int, offset: int) -> tuple[int, str] | None:
    path, call = callers.place_of(library, code)
    return _rest([each for each in variables_in(path) if call in (each.scope or ())], offset)


@functools.lru_cache(maxsize=4096)
def _global(library: Library, address: int) -> tuple[int, str] | None:
    if (place := callers.locate(library, address)) is None:
        return None
    return _rest([each for each in variables_in(place[0]) if each.scope is None], place[1])


def _rest(variables: list[Variable], offset: int) -> tuple[int, str] | None:
    holders = {each for each in variables if each.start <= offset < each.start + each.size}
    if len(holders) != 1:
        return None
    start, size, dtype, _ = holders.pop()
    return start + size - offset, dtype
