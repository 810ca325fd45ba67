"""Arrays compared and hashed block by block, so that no temporary is as large as they are."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import hashlib
import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pytest_hpcinvariants.buffers.memory import Array, address

#: A block of an array: a slice with a start and a stop for each axis.
Box = tuple[slice, ...]

_BLOCK_BYTES = 256 * 1024
_BLOCK_ITEMS = 32 * 1024
_X87_MANTISSA_BITS, _X87_BYTES = 63, 10

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def boxes(
    array: Array, axes: Sequence[int] | None = None, nbytes: int = _BLOCK_BYTES
) -> Iterator[Box]:
    """Cover the array with blocks of at most `nbytes`: in C order, or with `axes[-1]` fastest."""
    if array.nbytes == 0:
        return
    order = list(range(array.ndim) if axes is None else axes)
    room = min(nbytes // array.itemsize, _BLOCK_ITEMS)
    steps = {}
    for axis in reversed(order):
        steps[axis] = max(1, min(room, array.shape[axis]))
        room //= array.shape[axis]
    counts = [-(-array.shape[axis] // steps[axis]) for axis in order]
    box = [slice(0)] * array.ndim
    for position in itertools.product(*map(range, counts)):
        for axis, step in zip(order, position, strict=True):
            box[axis] = slice(step * steps[axis], min((step + 1) * steps[axis], array.shape[axis]))
        yield tuple(box)


def memory_order(array: Array) -> list[int]:
    """The axes from slowest to fastest, which is the quick way through the array."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def cut(array: Array, box: Box) -> Array:
    """The block as a view, which `array[box]` is not for a 0-d array."""
    return array[box] if box else array


def same_memory(old: Array, new: Array) -> bool:
    """A quick proof that two arrays of one shape are bitwise equal. False proves nothing."""
    alike = (old.flags.c_contiguous and new.flags.c_contiguous) or (
        old.flags.f_contiguous and new.flags.f_contiguous
    )
    return alike and old.dtype == new.dtype and not _memcmp(address(old), address(new), old.nbytes)


def bits_differ(old: Array, new: Array) -> Array:
    """A mask of the items whose bits differ."""
    old = old.astype(new.dtype, copy=False)  # A stored file may have the other byte order.
    differ = _words(old) != _words(new)
    return np.asarray(differ[..., 0] if differ.shape[-1] == 1 else differ.any(axis=-1))


def item_bytes(block: Array) -> bytes:
    """The items in C order, less their padding."""
    return _words(block).tobytes()


def digest(array: Array) -> bytes:
    """A hash of the items, the same whatever their strides."""
    hasher = hashlib.sha256()
    for box in boxes(array):
        hasher.update(item_bytes(cut(array, box)))
    return hasher.digest()[:16]


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """How far an item may be from its reference. With neither bound, not one bit."""

    rtol: float | None = None
    atol: float | None = None

    @property
    def bitwise(self) -> bool:
        return self.rtol is None and self.atol is None

    def validate(self, dtype: np.dtype[Any]) -> None:
        for name, bound in dataclasses.asdict(self).items():
            is_number = isinstance(bound, numbers.Real) and math.isfinite(bound)
            if bound is not None and not (is_number and bound >= 0):
                raise ValueError(f"{name}={bound!r} must be a finite number, and not negative")
        if not self.bitwise and dtype.kind not in "biufc":
            raise TypeError(
                f"rtol and atol apply to numbers, not to dtype {dtype}: "
                "leave them out to compare bitwise, or pass one numeric field at a time"
            )

    def exceeded(self, reference: Array, actual: Array) -> Array:
        """A mask of the items that are too far apart."""
        if self.bitwise:
            return bits_differ(reference, actual)
        with np.errstate(all="ignore"):
            allowed = (self.atol or 0.0) + (self.rtol or 0.0) * magnitude(reference)
            close = (distance(reference, actual) <= allowed) & np.isfinite(reference)
            same = (reference == actual) | (np.isnan(reference) & np.isnan(actual))
        return np.asarray(~(close | same))

    def __str__(self) -> str:
        bounds = [f"{k}={float(v):g}" for k, v in dataclasses.asdict(self).items() if v is not None]
        return f"by more than {', '.join(bounds)}" if bounds else "bitwise"


def magnitude(values: Array) -> Array:
    return np.asarray(np.abs(_widened(values)))


def distance(reference: Array, actual: Array) -> Array:
    if reference.dtype.kind in "iu":
        # As floats, large integers that differ can round to the same value.
        high, low = np.maximum(reference, actual), np.minimum(reference, actual)
        return _widened(np.subtract(high, low, dtype=np.uint64, casting="unsafe"))
    return magnitude(_widened(reference) - _widened(actual))


def _widened(values: Array) -> Array:
    return np.asarray(values, np.promote_types(values.dtype, np.float64))


def _words(block: Array) -> Array:
    """The block as unsigned integers, with one more axis that runs through each item."""
    word, used = _word_layout(block.dtype)
    words = block[..., None].view(word)
    return words if used is None else words[..., used]


@functools.lru_cache(maxsize=64)
def _word_layout(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], Array | None]:
    used = _used_bytes(dtype)
    if not used.all():
        return np.dtype(np.uint8), used
    return np.dtype(f"u{math.gcd(dtype.itemsize, 8)}"), None


def _used_bytes(dtype: np.dtype[Any]) -> Array:
    """False for an item's padding, which holds garbage or, in a view, another field."""
    if dtype.subdtype is not None:
        return np.tile(_used_bytes(dtype.base), math.prod(dtype.shape))
    used = np.full(dtype.itemsize, dtype.fields is None)
    for field, offset, *_ in (dtype.fields or {}).values():
        used[offset : offset + field.itemsize] |= _used_bytes(field)
    if dtype.char in "gG" and np.finfo(np.longdouble).nmant == _X87_MANTISSA_BITS:
        parts = used.reshape(-1, np.dtype(np.longdouble).itemsize)
        (parts if dtype.isnative else parts[:, ::-1])[:, _X87_BYTES:] = False
    return used
