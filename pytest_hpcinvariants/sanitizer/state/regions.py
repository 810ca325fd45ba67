"""Reads a buffer argument as mpi4py does: `array`, `[array, count, datatype]` and the rest.

Each reader gives None for what it cannot judge. That includes GPU arrays, and arguments that
mpi4py is about to refuse with an error of its own.
"""

from __future__ import annotations

import functools
import itertools
import numbers
import operator
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from pytest_hpcinvariants.sanitizer.state.datatypes import TypeMap, element_name, type_map
from pytest_hpcinvariants.sanitizer.state.footprints import Footprint
from pytest_hpcinvariants.sanitizer.state.records import Payload

UNREADABLE = (TypeError, ValueError, LookupError, BufferError, ArithmeticError, MPI.Exception)
#: Before MPI 4, a count is a C int. Longer buffers cannot be passed on as bytes.
MAX_COUNT = 2**31 - 1
_HEAD_BYTES = 32


class Region:
    """The memory that one buffer argument names."""

    def __init__(self, array: Any, datatype: MPI.Datatype | str | None, writes: bool) -> None:
        self.array, self.datatype, self.writes = array, datatype, writes
        if array is MPI.IN_PLACE or array is MPI.BOTTOM:  # they pose as empty buffers
            raise TypeError
        self.view = memoryview(array)
        if not self.view.contiguous or (writes and self.view.readonly) or "O" in self.view.format:
            raise BufferError
        self.types = type_map(self.view.format.lstrip("@<") if datatype is None else datatype)
        self.base = MPI.Get_address(self.view)

    def place(self, offset: int, footprint: Footprint, count: int | tuple[int, ...]) -> Region:
        view, types = self.view, self.types
        self.address, self.footprint = self.base + offset, footprint
        self.low, self.high = self.address + footprint.low, self.address + footprint.high
        self.nbytes = footprint.nbytes
        matrix = None
        if view.c_contiguous != view.f_contiguous and types.is_predefined:
            is_whole = footprint.dense and self.nbytes == view.nbytes
            matrix = ("C" if view.c_contiguous else "F", view.shape or ()) if is_whole else None
        self.payload = Payload(types.runs, types.size, count, matrix)
        self.is_inside = self.base <= self.low and self.high <= self.base + view.nbytes
        if not self.is_inside:
            self.is_inside = not self.nbytes or self._is_inside_parent()
        self.is_readable = self.is_inside and footprint.exact and self.nbytes > 0
        if self.is_readable:
            self._memory = memoryview(MPI.buffer.fromaddress(self.low, self.high - self.low))
        return self

    @property
    def element(self) -> str | None:
        """What the array itself says that it holds."""
        return _element_of_format(self.view.format)

    def as_bytes(self) -> list[Any] | None:
        """The same memory as a buffer argument of type `MPI.BYTE`, if it is that simple."""
        if not (self.is_readable and self.footprint.dense and self.types.is_predefined):
            return None
        if self.high - self.base > MAX_COUNT:
            return None
        return [self.array, (self.nbytes, self.low - self.base), MPI.BYTE]

    def read(self) -> bytes:
        if self.footprint.dense:
            return self._memory.tobytes()
        return self._cells()[self.footprint.cells[1]].tobytes()

    def contents(self) -> bytes | memoryview:
        """Like `read`, without a copy where that can be avoided."""
        return self._memory if self.footprint.dense else self.read()

    def write(self, data: bytes) -> None:
        if self.footprint.dense:
            self._memory[:] = data
        else:
            cells = self._cells()
            cells[self.footprint.cells[1]] = np.frombuffer(data, cells.dtype)

    def head(self) -> bytes:
        """The first few bytes, where they are cheap to get."""
        is_cheap = self.is_readable and self.footprint.dense
        return self._memory[:_HEAD_BYTES].tobytes() if is_cheap else b""

    def index_of(self, position: int) -> tuple[int, ...] | None:
        """The array's index for a position in what `read` gives."""
        if not self.footprint.dense:
            width, offsets = self.footprint.cells
            position = int(offsets[position // width]) + position % width
        offset = self.low + position - self.base
        if not (0 <= offset < self.view.nbytes and self.view.shape):
            return None
        item, shape = offset // self.view.itemsize, self.view.shape
        return tuple(
            map(int, np.unravel_index(item, shape, "C" if self.view.c_contiguous else "F"))
        )

    def overlaps(self, other: Region) -> bool:
        return self.footprint.overlaps(other.footprint, other.address - self.address)

    def _cells(self) -> NDArray[np.void]:
        width = self.footprint.cells[0]
        return np.ndarray(len(self._memory) - width + 1, f"V{width}", self._memory, strides=(1,))

    def _is_inside_parent(self) -> bool:
        """A slice is the usual way to say where a derived datatype starts in a larger array."""
        parent = self.array
        while True:
            above = parent.obj if isinstance(parent, memoryview | MPI.buffer) else None
            above = parent.base if isinstance(parent, np.ndarray) else above
            if above is None:
                break
            parent = above
        if isinstance(parent, MPI.buffer) and not len(parent):
            raise BufferError  # a bare address, whose bounds nobody has told us
        if self.types.is_predefined:
            return False
        start = MPI.Get_address(parent)
        return start <= self.low and self.high <= start + memoryview(parent).nbytes


def simple(spec: Any, writes: bool, blocks: int = 1) -> Region | None:
    """A buffer of `blocks` equal parts, as for `Send` or `Gather`."""
    try:
        array, count, displacement, datatype = _split(spec, (list, tuple))
        region = Region(array, datatype, writes)
        extent, offset = region.types.extent, 0
        if displacement is not None:
            offset = operator.index(displacement) * extent
            if displacement < 0 or (displacement and extent <= 0):
                return None
        if count is not None:
            count = operator.index(count)
        elif offset > region.view.nbytes:
            count = 1  # out of bounds, whatever was meant
        else:
            count, remainder = divmod(region.view.nbytes - offset, extent * blocks)
            if remainder:
                return None
        if count < 0:
            return None
        return region.place(offset, region.types.repeated(count * blocks), count)
    except UNREADABLE:
        return None


def vector(spec: Any, writes: bool, blocks: int) -> Region | None:
    """A buffer with a count and a displacement for each rank, as for `Gatherv`."""
    try:
        array, counts, displacements, datatype = _split(spec, (tuple,))
        region = Region(array, datatype, writes)
        extent = region.types.extent
        if counts is None:
            share, extra = divmod(region.view.nbytes // extent, blocks)
            counts = [share + (block < extra) for block in range(blocks)]
        counts = integers([counts] * blocks if _is_integer(counts) else counts, blocks)
        if displacements is None:
            displacements = [0, *itertools.accumulate(counts)][:blocks]
        elif _is_integer(displacements):
            displacements = [displacements * block for block in range(blocks)]
        offsets = [each * extent for each in integers(displacements, blocks)]
        return region.place(0, region.types.at(offsets, counts), counts)
    except UNREADABLE:
        return None


def mixed(spec: Any, writes: bool, blocks: int) -> Region | None:
    """A buffer with a datatype for each rank too, as for `Alltoallw`. It counts as bytes."""
    try:
        array, *middle, datatypes = spec
        counts, offsets = (middle[0] if len(middle) == 1 else middle) or (
            [1] * blocks,
            [0] * blocks,
        )
        fields = zip(datatypes, integers(offsets, blocks), integers(counts, blocks), strict=True)
        parts = [type_map(datatype).at([offset], count) for datatype, offset, count in fields]
        region = Region(array, MPI.BYTE, writes)
        region.types = _derived_bytes()
        return region.place(0, Footprint.joined(parts), tuple(part.nbytes for part in parts))
    except UNREADABLE:
        return None


def payload_of(region: Region | None) -> Payload | None:
    return None if region is None else region.payload


def _split(spec: Any, pairs: tuple[type, ...]) -> tuple[Any, Any, Any, Any]:
    """The array, count, displacement and datatype. One of `pairs` holds the middle two."""
    if not isinstance(spec, list | tuple):
        return spec, None, None, None
    if len(spec) == 4:
        return tuple(spec)
    if len(spec) == 2 and isinstance(spec[1], MPI.Datatype | str):
        return spec[0], None, None, spec[1]
    array, count, datatype = spec if len(spec) == 3 else (*spec, None)
    middle: Any = count if isinstance(count, pairs) else (count, None)
    count, displacement = middle
    return array, count, displacement, datatype


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def integers(values: Any, length: int) -> tuple[int, ...]:
    if len(values) != length:
        raise ValueError
    return tuple(map(operator.index, values))


@functools.cache
def _derived_bytes() -> TypeMap:
    datatype = MPI.BYTE.Dup()
    types = TypeMap(datatype)
    datatype.Free()
    return types


@functools.cache
def _element_of_format(code: str) -> str | None:
    try:
        return element_name(np.dtype(MPI.Datatype.fromcode(code.lstrip("@<")).typestr))
    except UNREADABLE:
        return None
