"""The C value inside an mpi4py object.

The names used here look private, but are mpi4py's documented way to reach it.
"""

from __future__ import annotations

import ctypes

from mpi4py import MPI

#: Unlike `request.handle`, this is not intercepted.
handle_of = MPI._handleof


def overwrite(target: MPI.Request | MPI.Status, source: MPI.Request | MPI.Status) -> None:
    if not isinstance(target, type(source)):
        raise TypeError(f"expected an MPI.{type(source).__name__}, not {type(target).__name__}")
    ctypes.memmove(MPI._addressof(target), MPI._addressof(source), MPI._sizeof(source))
