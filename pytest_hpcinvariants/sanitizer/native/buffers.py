"""Makes mpi4py's buffer arguments from C's pointers, counts and datatypes.

A pointer does not say how long its array is. Unless it is known to point into a variable, each
buffer is taken to be just as long as its call needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.native import variables
from pytest_hpcinvariants.sanitizer.native.c_call import CCall
from pytest_hpcinvariants.sanitizer.native.memory import InvalidArgument, wrapped

#: For a buffer of which nothing can be said. The rules pass over it.
UNKNOWN = [MPI.BOTTOM, 0, MPI.BYTE]
_EMPTY = bytearray()
EMPTY = [_EMPTY, 0, MPI.BYTE]
# Other datatypes may be made of addresses, and then rightly reach from one variable to another.
_OF_ONE_ARRAY = (MPI.COMBINER_NAMED, MPI.COMBINER_CONTIGUOUS, MPI.COMBINER_VECTOR)


def simple(call: CCall, address: int, count: int, type_handle: int, blocks: int = 1) -> list[Any]:
    """`[memory, count, datatype]`, where the memory has room for `blocks` times the count."""
    datatype = wrapped(MPI.Datatype, type_handle)
    if count < 0:
        raise InvalidArgument
    low, high = _span(datatype, 0, count * blocks)
    is_one_array = low == 0 < high and datatype.Get_envelope()[-1] in _OF_ONE_ARRAY
    array = variables.array_at(call.library, address) if is_one_array else None
    return [_memory(address, low, high) if array is None else array, count, datatype]


def vector(
    address: int, counts: list[int], displacements: list[int], type_handle: int
) -> list[Any]:
    """`[memory, counts, displacements, datatype]`, as for `Gatherv`."""
    datatype = wrapped(MPI.Datatype, type_handle)
    return [
        *_blocks(address, counts, displacements, datatype.extent, [datatype] * len(counts)),
        datatype,
    ]


def mixed(address: int, counts: list[int], offsets: list[int], handles: list[int]) -> list[Any]:
    """`[memory, counts, offsets, datatypes]`, as for `Alltoallw`. An empty block needs no type."""
    pairs = zip(counts, handles, strict=True)
    datatypes = [wrapped(MPI.Datatype, handle) if count else MPI.BYTE for count, handle in pairs]
    return [*_blocks(address, counts, offsets, 1, datatypes), datatypes]


def _blocks(
    address: int, counts: list[int], places: list[int], unit: int, types: Sequence[MPI.Datatype]
) -> tuple[Any, list[int], list[int]]:
    """C allows a negative displacement and mpi4py does not, so we start at the lowest block."""
    if min(counts, default=0) < 0:
        raise InvalidArgument
    first = min((place for place, count in zip(places, counts, strict=True) if count), default=0)
    places = [place - first if count else 0 for place, count in zip(places, counts, strict=True)]
    spans = [_span(t, place * unit, n) for t, place, n in zip(types, places, counts, strict=True)]
    lows, highs = zip((0, 0), *spans, strict=True)
    return _memory(address + first * unit, min(lows), max(highs)), counts, places


def _span(datatype: MPI.Datatype, offset: int, count: int) -> tuple[int, int]:
    """The first byte of `count` items, and the one after their last."""
    if not count or not datatype.size:
        return 0, 0
    low, length = datatype.Get_true_extent()
    last = (count - 1) * datatype.extent
    return offset + low + min(last, 0), offset + low + length + max(last, 0)


def _memory(address: int, low: int, high: int) -> Any:
    """A buffer that starts at `address`, and is part of one that holds the bytes low to high."""
    if low == high:
        return _EMPTY
    if address + low <= 0:
        raise InvalidArgument
    if not address:
        return MPI.BOTTOM
    if low >= 0:
        return MPI.buffer.fromaddress(address, high)
    whole: Any = MPI.buffer.fromaddress(address + low, max(high, 0) - low)
    return memoryview(whole)[-low:]
