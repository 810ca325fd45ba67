"""Gives the library that is preloaded into the program, compiled from `preload.c`."""

from __future__ import annotations

import sys
from pathlib import Path

from pytest_hpcinvariants.native_build import BuildError, build_library, c_compiler

SOURCE = Path(__file__).with_name("preload.c")
_PARTS = ("futex_waits.c", "file_waits.c", "unraced_waits.c")

_FLAGS = ("-O2", "-std=gnu11", "-fasynchronous-unwind-tables", "-pthread", "-ldl")
# The versions of pthread_cond_timedwait, which the source defines.
_VERSIONS = "GLIBC_2.2.5 {}; GLIBC_2.3.2 {} GLIBC_2.2.5;"


class CannotRace(Exception):
    """Why the program cannot be raced, and the remedy."""


def library(spare_folder: Path) -> Path:
    """The compiled library. It goes into `spare_folder` if the cache cannot be written."""
    if sys.platform != "linux":
        raise CannotRace(f"native programs can be raced only on Linux, not on {sys.platform}")
    parts = {name: SOURCE.with_name(name).read_text(encoding="utf-8") for name in _PARTS}
    try:
        return build_library(
            "preload",
            SOURCE.read_text(encoding="utf-8"),
            c_compiler(),
            [*_FLAGS, "-Wl,--version-script=versions"],
            spare_folder=spare_folder,
            files={"versions": _VERSIONS, **parts},
        )
    except BuildError as error:
        raise CannotRace(f"{error}\nThe library to preload also needs glibc's headers.") from None
