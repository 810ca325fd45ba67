"""Number types that numpy lacks, such as bfloat16, float8_e4m3fn and int4.

JAX takes them from the package ml_dtypes, torch has its own, and a .npy file can name neither.
So we hold their bits in a record with one field, named after the type: `[("bfloat16", "u2")]`.
Such an array is compared, hashed and stored like any other, whichever library it came from.
"""

from __future__ import annotations

import importlib
import importlib.util
import re
from typing import Any

import numpy as np

from pytest_hpcinvariants.buffers.memory import Array

_NAME = re.compile(r"bfloat16|float[468]_e\dm\d[a-z0-9]*|u?int[124]|b?complex32")


def as_ml_type(array: Array, name: str) -> Array:
    """A view of the array's bits as items of the type `name`. Other names leave it as it is."""
    return array.view([(name, f"u{array.itemsize}")]) if is_ml_name(name) else array


def is_ml_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def ml_name(dtype: np.dtype[Any]) -> str | None:
    """Give "bfloat16" for the dtype that holds it, and None for any of numpy's own types."""
    names = dtype.names or ()
    return names[0] if len(names) == 1 and is_ml_name(names[0]) and dtype[0].kind == "u" else None


def as_numbers(array: Array) -> Array:
    """The items in a type that numpy can compute with, which holds each of them exactly."""
    name = ml_name(array.dtype)
    if name is None:
        return array
    bits = np.array(array[name], f"u{array.itemsize}", order="C")
    wide = "complex64" if "complex" in name else "float32"
    # The array came from one of these two libraries, though perhaps in another process.
    ml_dtypes = importlib.util.find_spec("ml_dtypes") and importlib.import_module("ml_dtypes")
    if dtype := getattr(ml_dtypes, name, None):
        return np.asarray(bits.view(dtype), wide)
    torch = importlib.import_module("torch")
    tensor = torch.from_numpy(bits.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return np.asarray(tensor.to(getattr(torch, wide)))
