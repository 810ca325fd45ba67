"""Gives a communicator a key on which its ranks agree without a word between them."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from mpi4py import MPI
from mpi4py.MPI import COMM_WORLD  # bound now: tests replace it with a part of the world

from pytest_hpcinvariants.sanitizer.state.records import Envelope

UNKNOWN_ORIGIN, _WORLD, _SELF = range(3)

Ranks = tuple[int, ...]

_aliases = itertools.count()
_live: dict[Communicator, None] = {}


class Communicator:
    """Kept as an attribute of the MPI communicator, so that it lasts from test to test.

    Those that were made unseen have only their members to go by, and so can share a key.
    """

    def __init__(self, comm: MPI.Comm, local: Ranks, peers: Ranks, origin: int, name: str) -> None:
        self.comm, self.rank, self.name, self.is_inter = (
            MPI.Comm(comm),
            comm.rank,
            name,
            comm.is_inter,
        )
        #: This rank's group, and the group that ranks in calls refer to, which is the remote one
        #: of an intercommunicator.
        self.local, self.peers = local, peers
        self.members = tuple(sorted(local + peers)) if self.is_inter else local
        self.rank_of: dict[int | None, int] = {peer: i for i, peer in enumerate(peers)}
        #: An intracommunicator of all members. An intercommunicator made unseen has none.
        self.whole: MPI.Comm | None = None if self.is_inter else self.comm
        self.key = hash((origin, self.members))
        self.may_share_key = origin == UNKNOWN_ORIGIN
        #: Tells apart this rank's communicators that have the same key.
        self.alias = next(_aliases)
        self._children = itertools.count()
        _live[self] = None

    def envelope(self, peer: Any, tag: Any, wildcards: bool) -> Envelope | None:
        """None for `PROC_NULL`, and for arguments that MPI will refuse."""
        if not (hasattr(peer, "__index__") and hasattr(tag, "__index__")):
            return None
        any_peer, any_tag = wildcards and peer == MPI.ANY_SOURCE, wildcards and tag == MPI.ANY_TAG
        if not (any_peer or 0 <= peer < len(self.peers)) or not (any_tag or tag >= 0):
            return None
        return self.key, None if any_peer else self.peers[peer], None if any_tag else int(tag)

    def next_origin(self) -> int:
        """Call it for each collective call that makes something with a key of its own."""
        return hash((self.key, next(self._children)))

    def mark_freed(self) -> None:
        _live.pop(self, None)
        if self.is_inter and self.whole:
            self.whole.Free()


def communicator(comm: Any) -> Communicator | None:
    """None for one that we leave alone: null, or reaching beyond `COMM_WORLD`."""
    if not (isinstance(comm, MPI.Comm) and comm):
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
    """Begin to know a communicator. Its ranks must all give the same `origin`."""
    # MPICH 5.0 gives a topology that leaves ranks out the whole group of its parent.
    local = peers = _ranks_then_free(comm.Get_group())[: comm.size]
    if comm.is_inter:
        peers = _ranks_then_free(MPI.Intercomm(comm).Get_remote_group())
    known = Communicator(comm, local, peers, origin, name) if local and peers else None
    comm.Set_attr(_keyval(), known or False)
    return known


def private_copy(parent: Communicator, name: str) -> Communicator:
    """A communicator for our own use about a window or a file. It is collective to make."""
    # Unlike Dup, Split runs none of the user's attribute callbacks.
    copy = adopt(parent.comm.Split(), parent.next_origin(), name)
    assert copy is not None
    return copy


def world_ranks(group: Any) -> Ranks:
    """Empty if the group reaches beyond `COMM_WORLD`, or is none."""
    if not (isinstance(group, MPI.Group) and group and group.size):
        return ()
    world = COMM_WORLD.Get_group()
    ranks = tuple(group.Translate_ranks(None, world))
    world.Free()
    return () if MPI.UNDEFINED in ranks else ranks


def _ranks_then_free(group: MPI.Group) -> Ranks:
    ranks = world_ranks(group)
    group.Free()
    return ranks


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=_note_freed)


def _note_freed(comm: MPI.Comm, keyval: int, known: Communicator | bool) -> None:
    if isinstance(known, Communicator):
        known.mark_freed()
