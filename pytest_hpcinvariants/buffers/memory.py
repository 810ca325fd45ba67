"""Gives any buffer on the host as a numpy array, and knows whether it is safe to read.

Layouts and guards judge memory where it lies, so they take their views from here.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Pytest prints the arguments of each frame that it shows, and printing freed memory crashes.
# Every module that passes users' buffers to `as_array` sets this too.
__tracebackhide__ = True

Array = NDArray[Any]

_MAX_VIEWS = 100  # Of some objects, such as a mock, every `base` has a `base`.
_DLPACK_HOST_DEVICES = {1, 3, 11}  # The CPU, and host memory pinned by CUDA or ROCm.


class FreedMemoryError(ValueError):
    """The memory behind a buffer is gone."""


def as_array(buffer: Any) -> Array:
    """A view of the buffer's own memory, never a copy."""
    if is_on_gpu(buffer):
        raise TypeError(
            f"this {type(buffer).__name__} is a GPU array, and only host memory can be checked: "
            "copy it to the host (.get() or .cpu().numpy()) and check the copy"
        )
    if _is_freed(buffer):
        raise FreedMemoryError("MPI has freed this memory: check it before Free() or Free_mem()")
    array = np.asarray(buffer) if isinstance(buffer, np.ndarray | np.generic) else _view(buffer)
    if array.dtype.hasobject:
        raise TypeError(
            f"an array of dtype {array.dtype} holds pointers to objects, not their values: "
            "convert it to a numeric, fixed-width string or structured dtype"
        )
    return array


def as_values(values: Any) -> Array:
    """Like `as_array`, for checks that read only once and so can take numbers and lists too."""
    is_plain = isinstance(values, int | float | complex | list | tuple)
    return as_array(np.asarray(values) if is_plain else values)


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def is_owned_by_mpi(buffer: object) -> bool:
    return _mpi_owner(buffer) is not None


def _view(buffer: Any) -> Array:
    try:
        memory = memoryview(buffer)
    except ValueError as closed:
        raise FreedMemoryError(f"this {type(buffer).__name__} cannot be read: {closed}") from None
    except TypeError:
        if hasattr(buffer, "__dlpack__"):
            return np.from_dlpack(buffer)
        raise TypeError(
            f"a {type(buffer).__name__} is not a buffer: pass a numpy array, bytearray, "
            "array.array, mmap or another object with the buffer protocol"
        ) from None
    try:
        return np.asarray(memory)
    except ValueError:  # A format that numpy does not know, such as a C pointer.
        return np.frombuffer(memory, np.uint8)


def is_on_gpu(buffer: Any) -> bool:
    """True if the host cannot read its memory."""
    if isinstance(buffer, np.ndarray):
        return False
    if hasattr(buffer, "__dlpack_device__"):
        return buffer.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES
    return hasattr(buffer, "__cuda_array_interface__")


def _is_freed(buffer: Any) -> bool:
    owner = _mpi_owner(buffer)
    if hasattr(owner, "address"):
        return bool(owner.address == 0 and buffer.nbytes)
    return owner is not None and not owner


def _mpi_owner(buffer: Any) -> Any:
    """The window, or the result of `Alloc_mem`, at the end of a chain of views; else None."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None:
        return None
    for _ in range(_MAX_VIEWS):
        is_memoryview = isinstance(buffer, memoryview | mpi.buffer)
        try:
            parent = buffer.obj if is_memoryview else getattr(buffer, "base", None)
        except ValueError:  # A released memoryview.
            return None
        if parent is None:
            return buffer if isinstance(buffer, mpi.Win | mpi.buffer) else None
        buffer = parent
    return None
