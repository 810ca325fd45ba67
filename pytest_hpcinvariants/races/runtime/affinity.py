"""Keeps a search on one processor.

Only one thread runs at a time, and passing the baton to another processor costs more than
all the rest of a step.
"""

from __future__ import annotations

import contextlib
import ctypes
import os

from pytest_hpcinvariants.races.runtime.patching import Patches


def pin(patches: Patches) -> None:
    """Pin the calling thread, and so those that it starts, until `patches` are undone."""
    if not hasattr(os, "sched_setaffinity"):
        return
    real_get = os.sched_getaffinity
    allowed = real_get(0)
    with contextlib.suppress(OSError, ValueError):
        os.sched_setaffinity(0, {ctypes.CDLL(None).sched_getcpu()})
        patches.callback(os.sched_setaffinity, 0, allowed)
        # A pool that is sized by the processors must be the same size as in earlier runs.
        patches.set(os, "sched_getaffinity", lambda pid: real_get(pid) if pid else set(allowed))
