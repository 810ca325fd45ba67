"""Tells from an exception how it arose: on purpose, by accident, or out of a given wait."""

from __future__ import annotations

import asyncio
import concurrent.futures
import dis
import inspect
import queue
import re
import sys
import traceback
from types import FrameType

from pytest_hpcinvariants.races.runtime.deadlines import Deadline
from pytest_hpcinvariants.races.runtime.origins import Sources

_SPEAKS_OF_TIME = re.compile(r"time|deadline|expired|within|after \d|second", re.IGNORECASE)
_GIVING_UP = (queue.Empty, queue.Full, asyncio.CancelledError, concurrent.futures.CancelledError)
_CONTAINERS = (list, tuple, set, frozenset)
_MAX_DEPTH = 4


def is_deliberate(error: BaseException, sources: Sources) -> bool:
    """True for a class of the user's own or a `raise` in the user's code, but for no `assert`."""
    if isinstance(error, AssertionError):
        return False
    if isinstance(error, _GIVING_UP) or _is_users_class(error):
        return True
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not sources.is_users(last.tb_frame):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def could_mean_timeout(error: BaseException) -> bool:
    """A `RuntimeError` or another of Python's classes has to say so in its text."""
    if isinstance(error, _GIVING_UP) or _is_users_class(error):
        return True
    return _SPEAKS_OF_TIME.search(" ".join(a for a in error.args if isinstance(a, str))) is not None


def comes_out_of(error: BaseException, wait: Deadline, sources: Sources) -> bool:
    """Whether the call of the code under test that waited is the one that raised."""
    entries = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    raising = [entry for entry in entries if sources[entry[0].co_filename] in ("test", "subject")]
    if not raising or sources[raising[-1][0].co_filename] == "test":
        return wait.origin.forced and bool(raising) and raising[-1] in wait.callers
    waited = {function for function, _ in wait.callers}
    return any(
        function in waited
        if sources[function.co_filename] == "subject"
        else (function, line) in wait.callers
        for function, line in raising
    )


def holds_exception(frame: FrameType, variable: str) -> bool:
    """Whether a variable such as "self.results" holds an exception, in a list or a future."""
    first, *attributes = variable.split(".")
    value = frame.f_locals.get(first, frame.f_globals.get(first))
    for attribute in attributes:
        value = inspect.getattr_static(value, attribute, None)
    return _holds(value, _MAX_DEPTH)


def _holds(value: object, depth: int) -> bool:
    if isinstance(value, asyncio.Future | concurrent.futures.Future):
        # Asking with `exception()` would count as collecting it.
        failed = value.cancelled() or getattr(value, "_exception", None) is not None
        return failed or (depth > 0 and _holds(getattr(value, "_result", None), depth - 1))
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, _CONTAINERS):
        return depth > 0 and any(_holds(member, depth - 1) for member in value)
    return isinstance(value, BaseException)


def _is_users_class(error: BaseException) -> bool:
    return type(error).__module__.partition(".")[0] not in sys.stdlib_module_names
