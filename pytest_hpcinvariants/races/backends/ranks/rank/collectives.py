"""Makes each collective a gate: a rank makes the real call only when all its members have come.

So no rank waits inside MPI for another that the controller is holding back, and collectives always
synchronize, which MPI allows.
"""

from __future__ import annotations

from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants import calls
from pytest_hpcinvariants.races.backends.ranks.protocol import CollectiveStep
from pytest_hpcinvariants.races.backends.ranks.rank.communicators import (
    CommNames,
    group_name,
    members_of,
)
from pytest_hpcinvariants.races.backends.ranks.rank.link import StepLink
from pytest_hpcinvariants.races.backends.ranks.rank.refusals import (
    is_collective_access,
    name_or_refuse,
)
from pytest_hpcinvariants.races.backends.ranks.rank.requests import RequestTable

#: Other spellings of a collective, which different ranks may use for one and the same.
_SAME_AS = {"barrier": "Barrier", "Clone": "Dup", "Dup_with_info": "Dup"}


class CollectiveCalls:
    """The handlers of the calls that all members of a group must make."""

    def __init__(self, link: StepLink, names: CommNames, requests: RequestTable) -> None:
        self._link, self._names, self._requests = link, names, requests

    def on_collective(self, call: calls.CollectiveCall) -> Any:
        """A barrier is nothing but the gate."""
        name = _SAME_AS.get(call.method.name, call.method.name)
        if name == "Barrier" and self._link.is_stopped:
            return None  # so that a fixture gets to the rest of its teardown
        named = name_or_refuse(self._link, self._names, call.comm)
        if name == "Ibarrier":
            operation = self._requests.begin("other")
            origin, size = self._link.places.origin(), len(named.members)
            self._link.post(CollectiveStep(origin, operation.number, named.name, size, name))
            return self._requests.hand_out(operation)
        if call.root is not None:
            name += f" with root {call.root}"
        self._pass_gate(named.name, len(named.members), name)
        return None if name == "Barrier" else call.proceed()

    def on_new_comm(self, call: calls.NewCommCall) -> Any:
        """`Create_group` is collective over its group alone."""
        name = _SAME_AS.get(call.method.name, call.method.name)
        if call.comm is None or name == "Create_group":
            group: MPI.Group = vars(call)["group"]
            if group.Get_rank() != MPI.UNDEFINED:
                self._pass_group_gate(group.Dup(), name)
        else:
            named = name_or_refuse(self._link, self._names, call.comm)
            self._pass_gate(named.name, len(named.members), name)
        return call.proceed()

    def on_file(self, call: calls.FileCall | calls.FileAccessCall) -> Any:
        """What ranks do to a file on their own stays real, and is not varied."""
        name = call.method.name
        if isinstance(call, calls.FileCall) and name == "Open":
            self._pass_group_gate(call.comm.Get_group(), "File.Open")
        elif is_collective_access(call) or (isinstance(call, calls.FileCall) and name != "Seek"):
            self._pass_group_gate(call.file.Get_group(), f"File.{name}")
        return call.proceed()

    def _pass_group_gate(self, group: MPI.Group, name: str) -> None:
        members = members_of(group)
        self._pass_gate(group_name(members), len(members), name)

    def _pass_gate(self, comm: str, size: int, name: str) -> None:
        operation = self._requests.begin("other")
        step = CollectiveStep(self._link.places.origin(), operation.number, comm, size, name)
        self._requests.wait([step], operation)
