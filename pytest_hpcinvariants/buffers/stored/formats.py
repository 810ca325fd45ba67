"""Reads and writes golden files: one array as .npy, and anything else as .npz.

Users commit these files, so every format here must stay readable for good. None holds a pickle.
docs/golden-files.md describes them.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from pytest_hpcinvariants.buffers.blocks import boxes, cut
from pytest_hpcinvariants.buffers.containers.leaves import (
    Dense,
    Leaf,
    Leaves,
    Sparse,
    Value,
    single_array,
)
from pytest_hpcinvariants.buffers.differences import shorten
from pytest_hpcinvariants.buffers.masks import has_mask, pack, packed_dtype, unpack
from pytest_hpcinvariants.buffers.memory import Array

_MAX_HEADER_BYTES = 1024 * 1024  # Numpy's default refuses its own files of many fields.
_CONTENTS = "contents.json"
_CONTAINER_FORMAT = 1


class DamagedFileError(Exception):
    """A golden file is there, but cannot be read. The message says why."""


def suffix_for(leaves: Leaves) -> str:
    return ".npz" if single_array(leaves) is None else ".npy"


def other_format(path: Path) -> Path:
    """Where the result would lie if it were a container instead of an array, or the reverse."""
    return path.with_suffix(".npz" if path.suffix == ".npy" else ".npy")


def load(path: Path) -> Leaves:
    """The leaves of a file. One array is mapped, not read."""
    try:
        return {"": Dense(_map_array(path))} if path.suffix == ".npy" else _read_container(path)
    except FileNotFoundError:
        raise
    except Exception as error:  # Numpy's parser of headers raises a wide range of them.
        raise DamagedFileError(_why_unreadable(path, error)) from None


def predates_masks(path: Path) -> bool:
    """True for a .npy from `np.save`, which drops a mask. Ours are marked by version 2.0."""
    with path.open("rb") as file:
        return path.suffix == ".npy" and np.lib.format.read_magic(file) != (2, 0)


def save(path: Path, leaves: Leaves) -> None:
    with new_file(path) as file:
        if (array := single_array(leaves)) is not None:
            _write_array(file, array)
        else:
            _write_container(file, leaves)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that is on the disk in full after the block, or else is gone."""
    try:
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def write_npy(
    file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...], blocks: Iterable[Array]
) -> None:
    """Write an array that comes as blocks in C order, and that nobody need hold in full."""
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    # Numpy has no public writer for a header with names of fields that are not Latin-1.
    header = ascii(fields).encode()
    magic = np.lib.format.magic(2, 0)
    header += b" " * (-(len(magic) + 4 + len(header) + 1) % 64) + b"\n"
    file.write(magic + struct.pack("<I", len(header)) + header)
    for block in blocks:
        file.write(block.tobytes())


def _write_array(file: IO[bytes], array: Array) -> None:
    blocks = (cut(array, box) for box in boxes(array))
    if has_mask(array):
        write_npy(file, packed_dtype(array.dtype), array.shape, map(pack, blocks))
    else:
        write_npy(file, array.dtype, array.shape, blocks)


def _map_array(path: Path) -> Array:
    """This refuses pickles, and files that were cut short."""
    stored = np.lib.format.open_memmap(path, mode="r", max_header_size=_MAX_HEADER_BYTES)
    if extra := path.stat().st_size - stored.offset - stored.nbytes:
        raise ValueError(f"it is {extra:,} bytes longer than its header says")
    return unpack(np.asarray(stored))


def _write_container(file: IO[bytes], leaves: Leaves) -> None:
    # A bare ZipInfo has a fixed date, so the same result gives the same bytes.
    with zipfile.ZipFile(file, "w") as archive:

        def add(array: Array) -> str:
            name = f"{len(archive.filelist)}.npy"
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                _write_array(member, array)
            return name

        entries: dict[str, Any] = {}
        for path, leaf in leaves.items():
            if isinstance(leaf, Value):
                entries[path] = {"value": leaf.text, "is_number": leaf.number is not None}
            elif isinstance(leaf, Sparse):
                members = {"positions": add(leaf.positions), "entries": add(leaf.entries)}
                entries[path] = {"shape": leaf.shape, **members}
            elif leaf.array.dtype.hasobject:
                entries[path] = {"shape": leaf.array.shape, "texts": leaf.array.ravel().tolist()}
            else:
                entries[path] = {"array": add(leaf.array)}
        contents = {"format": _CONTAINER_FORMAT, "leaves": entries}
        archive.writestr(zipfile.ZipInfo(_CONTENTS), json.dumps(contents, indent=1))


def _read_container(path: Path) -> Leaves:
    with zipfile.ZipFile(path) as archive:
        contents = json.loads(archive.read(_CONTENTS))
        if contents["format"] != _CONTAINER_FORMAT:
            raise ValueError(f"a later version wrote it, in format {contents['format']}")
        return {path: _read_leaf(archive, entry) for path, entry in contents["leaves"].items()}


def _read_leaf(archive: zipfile.ZipFile, entry: dict[str, Any]) -> Leaf:
    def array(key: str) -> Array:
        with archive.open(entry[key]) as member:
            return unpack(np.lib.format.read_array(member, max_header_size=_MAX_HEADER_BYTES))

    if "value" in entry:
        return Value(entry["value"], _number(entry["value"]) if entry["is_number"] else None)
    if "positions" in entry:
        return Sparse(tuple(entry["shape"]), array("positions"), array("entries"))
    if "texts" in entry:
        return Dense(np.array(entry["texts"], object).reshape(entry["shape"]))
    return Dense(array("array"))


def _number(text: str) -> complex:
    if text in ("False", "True"):
        return text == "True"
    if text.lstrip("-").isdigit():
        return int(text)
    return complex(text) if "j" in text else float(text)


def _why_unreadable(path: Path, error: Exception) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return "it is a Git LFS pointer, which `git lfs pull` replaces with the data"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return f"it is damaged, cut short or not a plain {path.suffix} ({shorten(str(error))})"
