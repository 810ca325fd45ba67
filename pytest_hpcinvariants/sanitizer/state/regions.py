"""The memory that one buffer argument names: where it lies, what it holds, and its bytes now."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from pytest_hpcinvariants.sanitizer.state.datatypes import element_name, type_map
from pytest_hpcinvariants.sanitizer.state.footprints import Footprint
from pytest_hpcinvariants.sanitizer.state.records import Signature

UNREADABLE = (TypeError, ValueError, LookupError, BufferError, ArithmeticError, MPI.Exception)
#: Before MPI 4, a count is a C int. Longer buffers cannot be passed on as bytes.
MAX_COUNT = 2**31 - 1
_HEAD_BYTES = 32


class Region:
    """Make it with a function of `arguments`, which also calls `place`."""

    #: A whole array with no count or datatype given, which can break no rule by itself.
    is_plain = False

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
        self.signature = Signature(types.runs, types.size, count, matrix)
        self.is_inside = self.base <= self.low and self.high <= self.base + view.nbytes
        if not self.is_inside:
            self.is_inside = not self.nbytes or self._is_inside_parent()
        self.is_readable = self.is_inside and footprint.exact and self.nbytes > 0
        if self.is_readable:
            self._memory: Any = MPI.buffer.fromaddress(self.low, self.high - self.low)
        return self

    def copy_for(self, array: Any, view: memoryview) -> Region:
        """This plain region's twin in an array of the same type and shape. It is quick to make."""
        twin = Region.__new__(Region)
        twin.__dict__ = self.__dict__.copy()
        twin.array, twin.view = array, view
        twin.base = twin.address = twin.low = low = MPI.Get_address(view)
        twin.high = low + self.nbytes
        twin._memory = MPI.buffer.fromaddress(low, self.nbytes)
        return twin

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
            return bytes(self._memory)
        return self._cells()[self.footprint.cells[1]].tobytes()

    def holds(self, data: bytes) -> bool:
        """Whether `read` would give this. `startswith` compares without making a copy."""
        return data.startswith(self._memory if self.footprint.dense else self.read())

    def contents(self) -> Any:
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
        return bytes(self._memory[:_HEAD_BYTES]) if is_cheap else b""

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

    def spans(self) -> list[tuple[int, int]]:
        """The addresses that it covers. Empty if we do not know them exactly."""
        return self.footprint.spans_at(self.address)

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


@functools.cache
def _element_of_format(code: str) -> str | None:
    try:
        return element_name(np.dtype(MPI.Datatype.fromcode(code.lstrip("@<")).typestr))
    except UNREADABLE:
        return None
