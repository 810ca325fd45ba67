"""The calls that a search does not control. Meeting one is `[uncontrolled]`, and never a pass."""

from __future__ import annotations

from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants import calls
from pytest_hpcinvariants.races.backends.ranks.rank.communicators import CommNames, NamedComm
from pytest_hpcinvariants.races.backends.ranks.rank.link import StepLink

FROM_A_THREAD = "calls MPI from a second thread"

_JOINS_WORLDS = ("Spawn", "Spawn_multiple", "Accept", "Connect")
_PARTITIONED = ("Psend_init", "Precv_init")

#: Every call that could wait for another rank, or be waited for, as keys for `calls.listen`.
WATCHED: list[Any] = [
    *calls.Call.__subclasses__(),
    *(calls.method(MPI.Intracomm, name) for name in (*_JOINS_WORLDS, *_PARTITIONED)),
]


def refusal(call: calls.Call) -> str | None:
    """What the call does that is not controlled, as in "makes the one-sided call Put"."""
    method = call.method
    if isinstance(call, calls.OneSidedCall | calls.WindowCall):
        return f"makes the one-sided call Win.{method.name}"
    if method.name in _PARTITIONED:
        return f"uses a partitioned request, with {method.name}"
    if method.form == "persistent" and isinstance(call, calls.CollectiveCall):
        return f"uses a persistent collective, with {method.name}"
    is_compound = isinstance(call, calls.SendReceiveCall | calls.NewCommCall)
    if method.form == "nonblocking" and (is_compound or is_collective_access(call)):
        return f"makes the nonblocking call {method.name}"
    comm = getattr(call, "comm", None)
    makes_one = method.name in (*_JOINS_WORLDS, "Create_intercomm", "Create_from_groups")
    if makes_one or (isinstance(comm, MPI.Comm) and comm and comm.Is_inter()):
        return f"uses an intercommunicator, with {method.name}"
    return None


def is_collective_access(call: calls.Call) -> bool:
    """Whether it reads or writes a file together with the other ranks."""
    is_access = isinstance(call, calls.FileAccessCall)
    return is_access and call.method.family.endswith(("_all", "_ordered"))


def name_or_refuse(link: StepLink, names: CommNames, comm: MPI.Comm) -> NamedComm:
    """The communicator's name, if the ranks can agree on one."""
    return names.of(comm) or link.refuse(
        "uses two communicators with the same ranks that were made at import or by compiled code "
        "(make them in a fixture, or tell them apart with Set_name)"
    )
