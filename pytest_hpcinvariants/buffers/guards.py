"""Makes the arrays of `buffers.guarded`, which show a write past either end.

Each lies between two canaries: stretches of known bytes, which are compared when the test ends.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from pytest_hpcinvariants.buffers.differences import describe, describe_marked, name_of
from pytest_hpcinvariants.buffers.memory import Array, address, as_array
from pytest_hpcinvariants.buffers.poison import Poison
from pytest_hpcinvariants.findings import Finding, Report
from pytest_hpcinvariants.frames import user_location
from pytest_hpcinvariants.units import format_size
from pytest_hpcinvariants.wording import plural

_MIN_CANARY, _MAX_CANARY = 4096, 1024 * 1024
_ALIGNMENT = 64
_MAX_BYTES_SHOWN = 16
_PROT_NONE = 0
# Any floats made of these bytes are tiny, so that `a[n] += x` changes them. Left out are
# bytes that are common in data and fills. The count is prime.
_CANARY_BYTES = np.array(
    [byte for byte in range(0x81, 0xB1) if byte not in b"\x90\x99\x9a\xa5\xaa\xab\xad"], np.uint8
)

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Guard:
    """Owns one poisoned `array` and the canaries around it.

    Guards with different `serial` numbers have different canaries. Otherwise a copy of one item
    too many between two of them would replace a canary with its twin.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike,
        *,
        order: Literal["C", "F"],
        pages: bool,
        serial: int,
    ) -> None:
        if order not in ("C", "F"):
            raise ValueError(f'order={order!r} must be "C" or "F"')
        item = as_array(np.empty((), dtype))
        shape = (*np.broadcast_shapes(shape), *item.shape)
        nbytes = math.prod(shape) * item.itemsize
        # Two rows, since an index that is off by one along the slowest axis lands a row away.
        row = math.prod(shape[1:] if order == "C" else shape[:-1]) * item.itemsize
        margin = min(max(2 * row, _MIN_CANARY), _MAX_CANARY)
        memory, start = (_between_pages if pages else _on_the_heap)(nbytes, margin)

        self.array: Array = np.ndarray(shape, item.dtype, memory.data, start, order=order)
        self._description = describe(self.array)
        self._itemsize = item.itemsize
        self._start, self._stop = address(memory) + start, address(memory) + start + nbytes
        self._location = user_location()
        self._poison = Poison(self.array)
        self._before, self._after = (
            memory[start - margin : start],
            memory[start + nbytes :][:margin],
        )
        self._canary = np.resize(np.roll(_CANARY_BYTES, serial), margin)
        self._before[:] = self._canary
        self._after[:] = self._canary[: len(self._after)]

    def holds(self, view: Array) -> bool:
        return self._start <= address(view) <= self._stop

    def check_canaries(self) -> Report:
        findings = []
        for canary in (self._before, self._after):
            (hits,) = (canary != self._canary[: len(canary)]).nonzero()
            if hits.size:
                message = self._describe_hits(canary, hits)
                findings.append(Finding("buffer-overrun", message, location=self._location))
        return Report(findings)

    def check_written(self, view: Array, buffer: object) -> Report:
        """Report the items of `view`, a part of our array, that still hold their poison."""
        found = describe_marked(self._poison.unwritten(view), "never written")
        if not found and not self._poison.is_undecidable(view):
            return Report()
        subject = f"{name_of(buffer)} ({describe(view)})"
        if not found:
            message = f"{subject} equals its poison, but is too small for that to rule out chance"
            return Report([Finding("unwritten", message, "warning", location=user_location())])
        message = f"{subject}: {found}"
        if view.dtype.kind in "fc" and view.itemsize > 2:
            message += "\n\nAn item computed from an unwritten one, as by +=, keeps the poison too."
        return Report([Finding("unwritten", message, location=user_location())])

    def _describe_hits(self, canary: Array, hits: Array) -> str:
        first, last = int(hits[0]), int(hits[-1])
        if canary is self._before:
            kind, side, origin = "underrun", "before the start", -len(canary)
            near, far = len(canary) - last, len(canary) - first
        else:
            kind, side, origin = "overrun", "past the end", self._stop - self._start
            near, far = first + 1, last + 1
        distance = plural(near, "byte") if near == far else f"{near:,} to {far:,} bytes"
        low, high = ((origin + hit) // max(1, self._itemsize) for hit in (first, last))
        items = f"item {low}" if low == high else f"items {low} to {high}"
        written = canary[first : last + 1]
        shown = written[:_MAX_BYTES_SHOWN].tobytes().hex(" ")
        return (
            f"{kind} of a guarded array ({self._description}): "
            f"{plural(hits.size, 'byte')} changed, {distance} {side}"
            f"{' (where the canary ends: the damage may go on)' if far == len(canary) else ''}\n"
            f"  as flat {items}: {shown}{' ...' if len(written) > _MAX_BYTES_SHOWN else ''}"
        )


def _on_the_heap(nbytes: int, margin: int) -> tuple[Array, int]:
    """Memory for an array and a canary on each side, and the array's offset in it."""
    memory = np.empty(margin + _ALIGNMENT + nbytes + margin, np.uint8)
    return memory, margin + -(address(memory) + margin) % _ALIGNMENT


def _between_pages(nbytes: int, margin: int) -> tuple[Array, int]:
    """Memory for a canary and then an array, between pages that cannot be touched."""
    fence, usable = (-(-n // mmap.PAGESIZE) * mmap.PAGESIZE for n in (margin, margin + nbytes))
    mapping = np.frombuffer(mmap.mmap(-1, fence + usable + fence, mmap.MAP_PRIVATE), np.uint8)
    for offset in (0, fence + usable):
        if _mprotect(address(mapping) + offset, fence, _PROT_NONE):
            reason = os.strerror(ctypes.get_errno())
            raise OSError(f"no guard page for {format_size(nbytes)} ({reason}): omit pages=True")
    return mapping[fence:-fence], usable - nbytes
