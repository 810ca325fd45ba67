"""Compiles the library that is preloaded, once for each compiler and machine."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("preload.c")

_FLAGS = ("-shared", "-fPIC", "-O2", "-std=gnu11", "-fasynchronous-unwind-tables", "-pthread")
# The versions of pthread_cond_timedwait, which the source defines.
_VERSIONS = "GLIBC_2.2.5 {}; GLIBC_2.3.2 {} GLIBC_2.2.5;"
_COMPILE_SECONDS = 120


class CannotCheck(Exception):
    """Why the program cannot be raced, and the remedy."""


def library(spare_folder: Path) -> Path:
    """The compiled library. It goes into `spare_folder` if the cache cannot be written."""
    if sys.platform != "linux":
        raise CannotCheck(f"native programs can be raced only on Linux, not on {sys.platform}")
    compiler = _compiler()
    # A home folder may be shared by a cluster's unlike machines.
    identity = [compiler, _FLAGS, _VERSIONS, platform.machine(), platform.libc_ver()]
    digest = hashlib.sha256(SOURCE.read_bytes() + repr(identity).encode()).hexdigest()
    name = f"preload-{digest[:16]}.so"
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        return _build(compiler, cache / "pytest-hpcinvariants" / name)
    except (OSError, RuntimeError):
        return _build(compiler, spare_folder / name)


def _compiler() -> list[str]:
    name, *options = shlex.split(os.environ.get("CC", "")) or ["cc"]
    path = shutil.which(name)
    if path is None:
        raise CannotCheck(
            f"no C compiler: {name!r} was not found, and is needed to build a small library "
            "once. Install gcc or clang, or name one in CC."
        )
    # A sanitizer in CC is meant for the program: its runtime cannot be loaded with the library.
    return [str(Path(path).absolute()), *(o for o in options if not o.startswith("-fsanitize"))]


def _build(compiler: list[str], target: Path) -> Path:
    if target.is_file() and target.stat().st_size:
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    # Built aside and then renamed, so that a parallel run never loads half a file.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        Path(folder, "versions").write_text(_VERSIONS)
        command = [*compiler, *_FLAGS, "-Wl,--version-script=versions", str(SOURCE), "-ldl"]
        try:
            subprocess.run(
                [*command, "-o", "built.so"],
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                check=True,
                timeout=_COMPILE_SECONDS,
            )
            Path(folder, "built.so").replace(target)
        except (subprocess.SubprocessError, OSError) as error:
            output = getattr(error, "output", None) or str(error).encode()
            text = output.decode(errors="replace")[-2000:]
            raise CannotCheck(
                f"the C compiler {compiler[0]} could not build the library to preload, which "
                f"needs glibc's headers. Name another in CC.\n{text}"
            ) from None
    return target
