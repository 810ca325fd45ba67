"""Reads the buffers of a collective call from C, on those ranks on which they mean anything.

Elsewhere a program may give any pointer and any datatype, so those must not be looked at.
"""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

import numpy as np
from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.native import buffers, memory
from pytest_hpcinvariants.sanitizer.native.c_call import CCall
from pytest_hpcinvariants.sanitizer.native.memory import InvalidArgument

#: The side that only the root has.
_ROOTS_SIDE = {
    **dict.fromkeys(("Gather", "Gatherv", "Reduce"), "recv"),
    **dict.fromkeys(("Scatter", "Scatterv"), "send"),
}


def collective_fields(call: CCall) -> dict[str, Any]:
    """The arguments that are not plain words, such as `{"comm": ..., "sendbuf": [...]}`."""
    comm = call.object("comm")
    fields = {"comm": comm}
    if "op" in call.words:
        fields["op"] = memory.wrapped_unasked(MPI.Op, call.words["op"])
    if call.method.family.startswith("Neighbor") and not isinstance(comm, MPI.Topocomm):
        raise InvalidArgument
    if call.method.family == "Reduce_scatter":
        fields["recvcounts"] = call.counts("recvcounts", comm.size)
    for side in ("send", "recv"):
        if f"{side}buf" in call.words:
            # The other ranks compare this call with theirs, so it is delivered whatever it has.
            fields[f"{side}buf"] = buffers.UNKNOWN
            with contextlib.suppress(InvalidArgument):
                is_used = _is_significant(call, comm, side)
                fields[f"{side}buf"] = _buffer(call, comm, side) if is_used else None
            if call.method.form == "nonblocking":
                _as_array(fields[f"{side}buf"])
    return fields


def _as_array(spec: Any) -> None:
    """The sanitizer lets MPI work in a copy of the result, if that is an array."""
    if isinstance(spec, list) and type(spec[0]) is MPI.buffer and len(spec[0]):
        spec[0] = np.asarray(spec[0])


def _is_significant(call: CCall, comm: MPI.Comm, side: str) -> bool:
    family, root = call.method.family, call.words.get("root")
    if family == "Exscan" and side == "recv":
        return comm.rank > 0 or call.words["sendbuf"] == call.library.in_place
    if root is None:
        return True
    is_roots = side == _ROOTS_SIDE.get(family)
    if comm.is_inter:
        return root != MPI.PROC_NULL and (family == "Bcast" or is_roots == (root == MPI.ROOT))
    return not is_roots or root == comm.rank


def _buffer(call: CCall, comm: MPI.Comm, side: str) -> Any:
    words, family = call.words, call.method.family
    address = words[f"{side}buf"]
    if address == call.library.in_place:
        return MPI.IN_PLACE
    if "op" in words:
        return _reduced(call, comm, side)
    blocks = _blocks(family, comm, side)
    if f"{side}count" in words:
        count = words[f"{side}count"]
        type_handle = words[f"{side}type"] if count else memory.handle_of(MPI.BYTE)
        return buffers.simple(call, address, count, type_handle, blocks)
    counts = call.counts(f"{side}counts", blocks)
    if family == "Neighbor_alltoallw":  # its displacements are always MPI_Aints
        displacements = memory.integers(words[f"{side}displs"], blocks, ctypes.c_ssize_t)
    else:
        displacements = call.counts(f"{side}displs", blocks)
    if f"{side}type" in words:
        return buffers.vector(address, counts, displacements, words[f"{side}type"])
    types = memory.handles(MPI.Datatype, words[f"{side}types"], blocks)
    return buffers.mixed(address, counts, displacements, types)


def _blocks(family: str, comm: Any, side: str) -> int:
    """How many ranks have a block of their own in this buffer."""
    is_shared = family == "Bcast" or (side == "send" and "gather" in family.lower())
    if is_shared or (side == "recv" and family.startswith("Scatter")):
        return 1
    if family.startswith("Neighbor"):
        return int(comm.outdegree if side == "send" else comm.indegree)
    return int(comm.remote_size if comm.is_inter else comm.size)


def _reduced(call: CCall, comm: MPI.Comm, side: str) -> Any:
    words, family = call.words, call.method.family
    address, datatype = words[f"{side}buf"], words["datatype"]
    holds_input = side == "send" or words["sendbuf"] == call.library.in_place
    if family == "Reduce_scatter":
        counts = call.counts("recvcounts", comm.size)
        return buffers.simple(
            call, address, sum(counts) if holds_input else counts[comm.rank], datatype
        )
    blocks = comm.size if family == "Reduce_scatter_block" and holds_input else 1
    return buffers.simple(call, address, words["count"], datatype, blocks)
