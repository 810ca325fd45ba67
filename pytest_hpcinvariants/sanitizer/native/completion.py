"""Makes the calls that take requests, such as `MPI_Waitall`, through mpi4py."""

from __future__ import annotations

from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.native import memory
from pytest_hpcinvariants.sanitizer.native.c_call import CCall
from pytest_hpcinvariants.sanitizer.native.placeholders import NULL, Placeholders


def make_request_call(call: CCall, placeholders: Placeholders) -> None:
    """Complete, start, cancel or free the call's requests, and write the results for C."""
    words, name = call.words, call.method.name
    address = words.get("requests", words.get("request", 0))
    is_by_value = name == "Get_status"
    handles = (
        [address] if is_by_value else memory.handles(MPI.Request, address, words.get("count", 1))
    )
    if NULL in handles and name in ("Start", "Startall", "Cancel", "Free"):
        raise memory.InvalidArgument
    cls = MPI.Prequest if name.startswith("Start") else MPI.Request
    requests = [placeholders.request(handle, cls) for handle in handles]
    status = _statuses(call) if "statuses" in words else call.new_status()
    if "indices" in words and requests and not words["indices"]:
        raise memory.InvalidArgument
    fields = {"request": next(iter(requests), None), "requests": requests, "status": status}
    try:
        result = call.deliver(fields)
    except MPI.Exception:
        _write_statuses(call, status)  # they say which request failed
        raise
    finally:
        for index, request in enumerate(() if is_by_value else requests):
            if not request and handles[index] != NULL:
                placeholders.release(handles[index])
                memory.write_handle(MPI.Request, address, NULL, index)
    if _write_result(call, result):
        _write_statuses(call, status)


def _statuses(call: CCall) -> list[MPI.Status] | None:
    if call.words["statuses"] == call.library.statuses_ignore:
        return None
    if call.words["count"] and not call.words["statuses"]:
        raise memory.InvalidArgument
    return []


def _write_result(call: CCall, result: Any) -> bool:
    """False if a test has found nothing, so that there is no status."""
    words = call.words
    if "outcount" in words:
        memory.write_integers(words["outcount"], [MPI.UNDEFINED if result is None else len(result)])
        memory.write_integers(words["indices"], result or [])
        return bool(result)
    if "index" in words:
        index, result = result if "flag" in words else (result, True)
        memory.write_integers(words["index"], [index])
    if "flag" in words:
        memory.write_integers(words["flag"], [result])
    return bool(result)


def _write_statuses(call: CCall, status: list[MPI.Status] | MPI.Status | None) -> None:
    if isinstance(status, list):
        for index, each in enumerate(status[: call.words["count"]]):
            memory.write_status(call.words["statuses"], each, index)
    else:
        call.write_status(status)
