"""Makes point-to-point calls through mpi4py, so that the sanitizer can make them in its own way."""

from __future__ import annotations

from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.native import buffers, memory
from pytest_hpcinvariants.sanitizer.native.c_call import CCall
from pytest_hpcinvariants.sanitizer.native.placeholders import Placeholders

#: For each buffer argument: its count, its datatype, and the ranks at its other end.
_BUFFERS = {
    "buf": ("count", "datatype", ("dest", "source")),
    "sendbuf": ("sendcount", "sendtype", ("dest", "source")),
    "recvbuf": ("recvcount", "recvtype", ("source",)),
}
_NULL_MESSAGE = memory.handle_of(MPI.MESSAGE_NULL)

# The sanitizer knows a matched message by the object that its probe gave.
_matched: dict[int, MPI.Message] = {}


def make_message_call(call: CCall, placeholders: Placeholders) -> None:
    """Send, receive or probe, and write the results for C."""
    words, status = call.words, call.new_status()
    fields = {name: _buffer(call, name) for name in _BUFFERS if name in words}
    if "message" in words:
        message = call.object("message")
        fields["message"] = _matched.pop(memory.handle_of(message), message)
    try:
        result = call.deliver(fields | {"status": status})
    except MPI.Exception:
        call.write_status(status)  # a truncated message has one
        raise
    if "flag" in words:
        memory.write_integers(words["flag"], [bool(result)])
        if not result:
            return
    call.write_status(status)
    if "message" in words:
        memory.write_handle(MPI.Message, words["message"], _NULL_MESSAGE)
    if "newmessage" in words:
        _matched[memory.handle_of(result)] = result
        memory.write_handle(MPI.Message, words["newmessage"], memory.handle_of(result))
    if "newrequest" in words:
        memory.write_handle(MPI.Request, words["newrequest"], placeholders.stand_in(result))


def _buffer(call: CCall, name: str) -> Any:
    words = call.words
    count, datatype, peers = _BUFFERS[name]
    if name == "sendbuf" and "recvbuf" in words:
        peers = ("dest",)
    ranks = {words[peer] for peer in peers if peer in words}
    # Where nothing is moved, programs give null pointers and null datatypes.
    if ranks == {MPI.PROC_NULL} and words[count] >= 0:
        return buffers.EMPTY
    return buffers.simple(call, words[name], words[count], words[datatype])
