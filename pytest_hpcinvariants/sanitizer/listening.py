"""Puts our functions in the place of mpi4py's methods for one test, and takes them out again."""

from __future__ import annotations

import functools
import os
import platform
import sys
from collections.abc import Callable
from typing import Any

import mpi4py
from mpi4py import MPI

from pytest_hpcinvariants.frames import is_our_file, is_stdlib_file
from pytest_hpcinvariants.interpose import replace_attribute
from pytest_hpcinvariants.sanitizer.handlers import (
    collectives,
    completion,
    exchanges,
    one_sided,
    receives,
    sends,
)
from pytest_hpcinvariants.sanitizer.handlers import communicators as handles
from pytest_hpcinvariants.sanitizer.handlers.table import Handler
from pytest_hpcinvariants.sanitizer.session import Session
from pytest_hpcinvariants.sanitizer.state.records import Call

_TABLES = [
    each.TABLE for each in (sends, receives, exchanges, completion, collectives, handles, one_sided)
]
_MPI4PY_FOLDER = mpi4py.__file__.rpartition(os.sep)[0] + os.sep
# Compiled under a name that is not ours, so that these count as a user's calls.
_SELF_TEST = compile(
    "MPI.COMM_SELF.Isend(b'', MPI.PROC_NULL).Wait(); MPI.Request.Waitall([])", "<self-test>", "exec"
)
_SELF_TEST_CALLS = 3

_session: Session | None = None
_originals: dict[tuple[type, str], object] = {}


class InterceptionError(RuntimeError):
    """Mpi4py's calls cannot be watched on this Python."""


def start() -> Session:
    """Collective over `COMM_WORLD`."""
    global _session
    if _session is not None:
        raise RuntimeError("the sanitizer is already running")
    _session = session = Session()
    try:
        exec(_SELF_TEST, {"MPI": MPI})  # fills any cache of the interpreter's with the originals
        for (cls, name), replacement in _replacements().items():
            _originals[cls, name] = replace_attribute(cls, name, replacement)
        exec(_SELF_TEST, {"MPI": MPI})
        if session.calls_made != _SELF_TEST_CALLS:
            raise RuntimeError(f"it saw {session.calls_made} of {_SELF_TEST_CALLS} calls")
    except Exception as error:
        stop()
        raise InterceptionError(
            f"the sanitizer cannot watch mpi4py {mpi4py.__version__} on "
            f"{platform.python_implementation()} {platform.python_version()}: its self-test failed "
            f"({error}). Use CPython 3.10 to 3.13, or run without the sanitizer."
        ) from None
    session.calls_made = 0
    return session


def stop() -> None:
    global _session
    _session = None
    while _originals:
        (cls, name), original = _originals.popitem()
        replace_attribute(cls, name, original)


@functools.cache
def _replacements() -> dict[tuple[type, str], object]:
    replacements: dict[tuple[type, str], object] = {}
    for table in _TABLES:
        for (cls, name), handler in table.handlers.items():
            original = vars(cls)[name]
            if isinstance(original, classmethod):
                replacements[cls, name] = classmethod(_intercept(name, original.__func__, handler))
            elif callable(original):
                replacements[cls, name] = _intercept(name, original, handler)
            else:
                replacements[cls, name] = property(_intercept(name, original.__get__, handler))
    return replacements


def _intercept(name: str, real: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    @functools.wraps(real)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        # It may be called long after the test, through a bound method that was kept.
        session, frame = _session, sys._getframe().f_back
        if session is None or frame is None or _is_ours(frame.f_code.co_filename):
            return real(*args, **kwargs)
        while _is_go_between(frame.f_code.co_filename) and frame.f_back is not None:
            frame = frame.f_back
        call = Call(session.rank, name, frame.f_code.co_filename, frame.f_lineno)
        session.calls_made += 1
        session.look()
        try:
            return handler(session, call, real, *args, **kwargs)
        finally:
            session.look()
            if session.findings and not session.is_closed:
                session.raise_findings()

    return intercepted


_is_ours = functools.cache(is_our_file)


@functools.cache
def _is_go_between(filename: str) -> bool:
    return filename.startswith(_MPI4PY_FOLDER) or is_stdlib_file(filename)
