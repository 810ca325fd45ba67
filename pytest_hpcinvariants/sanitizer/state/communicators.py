"""Gives a communicator a key on which its ranks agree without a word between them."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from mpi4py import MPI
from mpi4py.MPI import COMM_WORLD  # bound now: tests replace it with a part of the world

_aliases = itertools.count()
_live: dict[Communicator, None] = {}
UNKNOWN_ORIGIN, _WORLD, _SELF = range(3)


class Communicator:
    """Kept as an attribute of the MPI communicator, so that it lasts from test to test.

    Those that were made unseen have only their members to go by, and so can share a key.
    """

    def __init__(self, comm: MPI.Comm, members: tuple[int, ...], origin: int, name: str) -> None:
        self.comm = MPI.Comm(comm)
        self.members, self.rank, self.size = members, comm.rank, len(members)
        self.rank_of: dict[int | None, int] = {member: i for i, member in enumerate(members)}
        self.key = hash((origin, members))
        self.alias = next(_aliases)
        self.name = name
        self._children = itertools.count()
        _live[self] = None

    def mark_freed(self) -> None:
        _live.pop(self, None)

    def next_origin(self) -> int:
        """Call it for each collective call that makes a communicator or a window."""
        return hash((self.key, next(self._children)))


def communicator(comm: MPI.Comm) -> Communicator | None:
    """None for one that we leave alone: null, inter, or reaching beyond `COMM_WORLD`."""
    if not comm:
        return None
    known: Any = comm.Get_attr(_keyval())
    if known is None:
        if comm == COMM_WORLD:
            return adopt(comm, _WORLD, "COMM_WORLD")
        if comm == MPI.COMM_SELF:
            return adopt(comm, _SELF, "COMM_SELF")
        return adopt(comm, UNKNOWN_ORIGIN, comm.name or "a communicator made earlier")
    return known or None


def with_key(key: int) -> list[Communicator]:
    """Those that we have seen in any test, and that are not freed."""
    return [each for each in list(_live) if each.key == key]


def adopt(comm: MPI.Comm, origin: int, name: str) -> Communicator | None:
    members = None if comm.is_inter else world_ranks(comm.Get_group())
    # MPICH 5.0 gives a topology that leaves ranks out the whole group of its parent.
    known = Communicator(comm, members[: comm.size], origin, name) if members else None
    comm.Set_attr(_keyval(), known or False)
    return known


def world_ranks(group: MPI.Group) -> tuple[int, ...] | None:
    """Frees the group."""
    world = COMM_WORLD.Get_group()
    ranks = tuple(group.Translate_ranks(None, world))
    world.Free()
    group.Free()
    return None if MPI.UNDEFINED in ranks else ranks


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=_note_freed)


def _note_freed(comm: MPI.Comm, keyval: int, known: Communicator | bool) -> None:
    if isinstance(known, Communicator):
        known.mark_freed()
