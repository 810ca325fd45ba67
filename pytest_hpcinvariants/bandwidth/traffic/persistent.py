"""Remembers what each persistent request does when it is started.

A solver makes its requests once, often in a fixture, and that may serve several tests. So this
knowledge belongs to the process and not to a test, and lasts as long as the request's object.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.bandwidth.traffic.log import TrafficLog

#: What to do when a request completes, given its status.
OnCompletion = Callable[[Any], None]
#: Writes a start at this time into a log, and says what to do when the request completes.
OnStart = Callable[[TrafficLog, float], OnCompletion | None]

_by_id: dict[int, tuple[weakref.ref[MPI.Request], OnStart]] = {}


def remember(request: MPI.Request, on_start: OnStart) -> None:
    key = id(request)
    _by_id[key] = weakref.ref(request, lambda _: _by_id.pop(key, None)), on_start


def recall(request: MPI.Request) -> OnStart | None:
    """None for a request that was made while nobody listened."""
    known = _by_id.get(id(request))
    return known[1] if known else None
