"""Makes a call just as C gave it, in the middle of the sanitizer's checks.

Collectives, and calls on communicators, datatypes, windows and files, go this way. mpi4py's own
methods would not do the same: its `Dup`, for one, changes the new communicator's error handler.
"""

from __future__ import annotations

from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.native import memory
from pytest_hpcinvariants.sanitizer.native.c_call import CLASSES, CCall
from pytest_hpcinvariants.sanitizer.native.placeholders import Placeholders


def make_unchanged(call: CCall, fields: dict[str, Any], placeholders: Placeholders) -> None:
    """Deliver the call with these arguments. When the listeners proceed, C's own is made."""
    words, status = call.words, call.new_status()

    def real(*args: Any) -> Any:
        _take_over_changes(call, fields, dict(zip(call.method.fields, args, strict=True)))
        if code := call.make():
            raise MPI.Exception(code)
        return _result(call, args[0])

    result = call.deliver(fields | {"status": status}, real)
    call.write_status(status)
    if call.function.name == "Win_test":
        memory.write_integers(words["flag"], [result])
    if "newrequest" in words:
        request = result[-1] if isinstance(result, tuple) else result
        memory.write_handle(MPI.Request, words["newrequest"], placeholders.stand_in(request))


def _take_over_changes(call: CCall, given: dict[str, Any], wanted: dict[str, Any]) -> None:
    """A listener may ask for a status, or give a collective a copy of its result buffer."""
    names = call.function.names
    if wanted.get("status") is not None:
        call.array[names.index("status")] = MPI._addressof(wanted["status"])
    for name in ("sendbuf", "recvbuf"):
        if wanted.get(name) is not given.get(name):
            shift = MPI.Get_address(wanted[name][0]) - MPI.Get_address(given[name][0])
            call.array[names.index(name)] += shift


def _result(call: CCall, subject: Any) -> Any:
    """What mpi4py's method would have returned."""
    if call.function.name == "Win_test":
        return bool(memory.integers(call.words["flag"], 1)[0])
    made = [_made(call, name, subject) for name in call.words if name.startswith("new")]
    return tuple(made) if len(made) > 1 else made[0] if made else None


def _made(call: CCall, name: str, subject: Any) -> Any:
    cls = CLASSES[name]
    (handle,) = memory.handles(cls, call.words[name])
    if cls is MPI.Request and call.method.form == "persistent":
        cls = MPI.Prequest
    elif cls is MPI.Comm and "newrequest" in call.words:
        cls = type(subject)  # the copy cannot be asked for its kind until it is complete
    elif cls is MPI.Comm and memory.wrapped_unasked(cls, handle):
        return memory.wrapped(cls, handle)
    return memory.wrapped_unasked(cls, handle)
