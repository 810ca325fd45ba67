"""Golden arrays in .npy files.

Users commit these files, so `stored_path` is a format: a test must find its file for good.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pytest_hpcinvariants.buffers.blocks import Tolerance, digest
from pytest_hpcinvariants.buffers.comparison import compare
from pytest_hpcinvariants.buffers.differences import describe, shorten
from pytest_hpcinvariants.buffers.memory import Array

# Not "__snapshots__": syrupy deletes the files in that folder which it does not know.
_FOLDER = "hpc_snapshots"
_MAX_HEADER_BYTES = 1024 * 1024  # Numpy's default refuses its own files of many fields.


def stored_path(module: Path, test: str, name: str, place: tuple[int, int] | None) -> Path:
    """The file for one array of one test. `place` is the rank count and rank, unless shared.

    The readable parts may be cut short, and may coincide. The hash is what tells files apart.
    """
    identity = json.dumps([module.name, test, name]).encode("ascii")
    parts = [_slug(test, 64), _slug(name, 32), hashlib.sha256(identity).hexdigest()[:16]]
    if place is not None:
        parts.append("n{}-rank{}".format(*place))
    return module.parent / _FOLDER / _slug(module.stem, 64) / f"{'.'.join(parts)}.npy"


def mismatch(path: Path, array: Array, tolerance: Tolerance) -> str | None:
    """How the array fails to match the file, or None if it does match."""
    try:
        stored = _load(path)
    except FileNotFoundError:
        return "has no stored file"
    except Exception as error:  # Numpy's parser of headers raises a wide range of them.
        return f"has a stored file that cannot be read: {_why_unreadable(path, error)}"
    if stored.shape != array.shape or not np.can_cast(stored.dtype, array.dtype, "equiv"):
        return f"was stored as ({describe(stored)})"
    found = compare(stored, array, tolerance)
    if not found.count:
        return None
    return f"differs {tolerance} in {found.share} (stored -> now)\n{found.details()}"


def update(path: Path, array: Array, tolerance: Tolerance) -> tuple[bool, str]:
    """Make the file match. Give whether that took a write, and a hash of what it now holds.

    A file within the tolerance stays, so that rounding does not churn the repository.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with _taking_turns(path.parent):
        stale = mismatch(path, array, tolerance) is not None
        if stale:
            _write_atomically(path, array)
        stored = _load(path)
        return stale, f"{stored.dtype} {stored.shape} {digest(stored).hex()}"


def _slug(text: str, length: int) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:length].strip("-") or "_"


def _load(path: Path) -> Array:
    """Map the file instead of reading it. This refuses pickles, and files cut short."""
    stored = np.lib.format.open_memmap(path, mode="r", max_header_size=_MAX_HEADER_BYTES)
    if extra := path.stat().st_size - stored.offset - stored.nbytes:
        raise ValueError(f"it is {extra:,} bytes longer than its header says")
    return np.asarray(stored)


def _why_unreadable(path: Path, error: Exception) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return "it is a Git LFS pointer, which `git lfs pull` replaces with the data"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return f"it is damaged, cut short or not a plain .npy ({shorten(str(error))})"


def _write_atomically(path: Path, array: Array) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.save(file, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """Let one rank write a shared file, and the others compare with what it wrote."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems have no locks. Each write is still atomic there.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
