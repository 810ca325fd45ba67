"""Collective calls: blocking, nonblocking and persistent, of buffers and of pickled objects."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.handlers.completion import make_persistent
from pytest_hpcinvariants.sanitizer.handlers.table import Real, Table
from pytest_hpcinvariants.sanitizer.peers.comparisons import Meeting
from pytest_hpcinvariants.sanitizer.session import Session
from pytest_hpcinvariants.sanitizer.state import regions
from pytest_hpcinvariants.sanitizer.state.communicators import Communicator
from pytest_hpcinvariants.sanitizer.state.operations import Operation
from pytest_hpcinvariants.sanitizer.state.records import Call, Collective, Payload
from pytest_hpcinvariants.sanitizer.state.regions import Region, mixed, payload_of, simple, vector

TABLE = Table()


class _Side(NamedTuple):
    """How one buffer argument is read, and on which ranks it matters."""

    read: Callable[[Any, bool, int], Region | None] = simple
    has_block_for_each: bool = False
    at: Literal["all", "root", "others"] = "all"


class _Shape(NamedTuple):
    parameters: str
    send: _Side | None = None
    receive: _Side | None = None


_ONE, _EACH, _V, _W = _Side(), _Side(simple, True), _Side(vector, True), _Side(mixed, True)
_SHAPES = {
    "Barrier": _Shape(""),
    "Bcast": _Shape("buf root", _Side(at="root"), _Side(at="others")),
    "Gather": _Shape("sendbuf recvbuf root", _ONE, _Side(simple, True, "root")),
    "Gatherv": _Shape("sendbuf recvbuf root", _ONE, _Side(vector, True, "root")),
    "Scatter": _Shape("sendbuf recvbuf root", _Side(simple, True, "root"), _ONE),
    "Scatterv": _Shape("sendbuf recvbuf root", _Side(vector, True, "root"), _ONE),
    "Allgather": _Shape("sendbuf recvbuf", _ONE, _EACH),
    "Allgatherv": _Shape("sendbuf recvbuf", _ONE, _V),
    "Alltoall": _Shape("sendbuf recvbuf", _EACH, _EACH),
    "Alltoallv": _Shape("sendbuf recvbuf", _V, _V),
    "Alltoallw": _Shape("sendbuf recvbuf", _W, _W),
    "Reduce": _Shape("sendbuf recvbuf op root", _ONE, _Side(at="root")),
    "Allreduce": _Shape("sendbuf recvbuf op", _ONE, _ONE),
    "Scan": _Shape("sendbuf recvbuf op", _ONE, _ONE),
    "Exscan": _Shape("sendbuf recvbuf op", _ONE, _ONE),
    "Reduce_scatter_block": _Shape("sendbuf recvbuf op", _EACH, _ONE),
    "Reduce_scatter": _Shape("sendbuf recvbuf recvcounts op", _ONE, _ONE),
}
_SHAPES |= {
    f"Neighbor_{name.lower()}": s
    for name, s in _SHAPES.items()
    if name.startswith(("Allg", "Allt"))
}
_OF_OBJECTS = {
    "barrier": "",
    "bcast": "obj root",
    "gather": "sendobj root",
    "scatter": "sendobj root",
    "allgather": "sendobj",
    "alltoall": "sendobj",
    "reduce": "sendobj op root",
    "allreduce": "sendobj op",
    "scan": "sendobj op",
    "exscan": "sendobj op",
    "neighbor_allgather": "sendobj",
    "neighbor_alltoall": "sendobj",
}
_OPS = "SUM PROD MAX MIN MAXLOC MINLOC LAND LOR LXOR BAND BOR BXOR REPLACE NO_OP"
_OP_NAMES = {getattr(MPI, name).handle: f"MPI.{name}" for name in _OPS.split()}


def _collective(
    family: str,
    shape: _Shape,
    form: str,
    session: Session,
    call: Call,
    real: Real,
    comm: MPI.Comm,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    known, names = session.comm(comm), shape.parameters.split()
    given = dict(zip(names, args, strict=False)) | kwargs
    root = given.get("root", 0) if "root" in names else None
    if known is None or not (root is None or hasattr(root, "__index__")):
        return real(comm, *args, **kwargs)
    root = None if root is None else operator.index(root)
    op = _op_name(given.get("op", MPI.SUM)) if "op" in names else None
    in_place = any(given.get("sendbuf", 0) is each for each in (None, MPI.IN_PLACE))
    in_place &= not family.startswith("Scatter")  # there, None is just a rank that is not the root
    send, receive = _buffers(family, shape, comm, known, given, root, in_place)
    used = [region for region in (send, receive) if region is not None]
    sent, received = _payloads(family, known, given, send, receive, in_place)
    name = "Barrier" if call.method == "barrier" else call.method
    part = Collective(call, name, root, op, sent, received)
    session.admit(call, used, starts_now=form != "persistent")
    meeting = session.meet(known, part, blocks=form == "blocking")
    if form == "blocking":
        return real(comm, *args, **kwargs)
    # Only where every byte of the result is sure to be written.
    poison = not in_place and not family.startswith(("Neighbor", "Exscan"))

    def start(
        session: Session,
        call: Call,
        launch: Callable[[], MPI.Request],
        meeting: Meeting | None = None,
    ) -> MPI.Request | None:
        operation = Operation(call, used)
        operation.meeting = meeting
        with session.lock:
            session.watch(operation, poison)
            if operation.incoming is not None:
                operation.incoming.is_written_once = False
            session.start(operation, launch)
        return operation.request

    if form == "persistent":
        return make_persistent(session, call, used, lambda: real(comm, *args, **kwargs), start)
    return start(session, call, lambda: real(comm, *args, **kwargs), meeting)


def _buffers(
    family: str,
    shape: _Shape,
    comm: Any,
    known: Communicator,
    given: dict[str, Any],
    root: int | None,
    in_place: bool,
) -> tuple[Region | None, Region | None]:
    send, receive = shape.send, shape.receive
    if send is None or receive is None:
        return None, None
    sources = destinations = known.size
    if family.startswith("Neighbor"):
        edges = comm.inoutedges
        if MPI.PROC_NULL in edges[0] + edges[1] and family.endswith(("v", "w")):
            return None, None  # the blocks of missing neighbours may hold anything
        sources, destinations = map(len, edges)
    if in_place and family == "Reduce_scatter_block":
        receive = _EACH

    def read(side: _Side, name: str, writes: bool, blocks: int) -> Region | None:
        if side.at != "all" and (side.at == "root") != (known.rank == root):
            return None
        spec = given.get(name, given.get("buf"))
        return side.read(spec, writes, blocks if side.has_block_for_each else 1)

    return read(send, "sendbuf", False, destinations), read(receive, "recvbuf", True, sources)


def _payloads(
    family: str,
    known: Communicator,
    given: dict[str, Any],
    send: Region | None,
    receive: Region | None,
    in_place: bool,
) -> tuple[Payload | None, Payload | None]:
    """What this rank sends to each of the others, and expects from each."""
    if family.startswith("Neighbor"):
        return None, None
    sent, received = payload_of(send), payload_of(receive)
    if in_place and received is not None:
        sent = received
        if "gather" in family.lower():
            sent = received._replace(count_=received.items(known.rank))
    if family == "Reduce_scatter" and sent is not None:
        sent = received = sent._replace(matrix=None)
        try:
            counts = regions.integers(given.get("recvcounts"), known.size)
        except regions.UNREADABLE:
            return sent, received
        return sent._replace(count_=counts), sent._replace(count_=counts[known.rank])
    return sent, received


def _op_name(op: object) -> str:
    return _OP_NAMES.get(op.handle if isinstance(op, MPI.Op) else None, "a function of your own")


def _register() -> None:
    for cls in (MPI.Comm, MPI.Intracomm, MPI.Topocomm):
        for family, shape in _SHAPES.items():
            forms = {
                "blocking": family,
                "nonblocking": f"I{family.lower()}",
                "persistent": f"{family}_init",
            }
            for form, name in forms.items():
                TABLE.handles(cls, name)(functools.partial(_collective, family, shape, form))
        for name, parameters in _OF_OBJECTS.items():
            TABLE.handles(cls, name)(
                functools.partial(_collective, name, _Shape(parameters), "blocking")
            )


_register()
