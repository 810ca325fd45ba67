"""Translates the ranks of any communicator or window to those of `COMM_WORLD`."""

from __future__ import annotations

import dataclasses
import functools

from mpi4py import MPI


@dataclasses.dataclass(frozen=True)
class Peers:
    """The processes that a communicator's `dest` and `source` stand for."""

    world_ranks: list[int]
    #: The same on every rank of the communicator.
    members_hash: int


def peers_of(comm: MPI.Comm) -> Peers:
    """Kept as an attribute of the communicator, which MPI drops when the handle is freed."""
    peers = comm.Get_attr(_keyval())
    if not isinstance(peers, Peers):
        local = world_ranks(comm.Get_group())
        remote = world_ranks(MPI.Intercomm(comm).Get_remote_group()) if comm.is_inter else local
        peers = Peers(remote, hash(tuple(sorted({*local, *remote}))))
        comm.Set_attr(_keyval(), peers)
    return peers


def world_ranks(group: MPI.Group) -> list[int]:
    """The members of a group, which this then frees."""
    world = MPI.COMM_WORLD.Get_group()
    ranks = group.Translate_ranks(None, world)
    world.Free()
    group.Free()
    return ranks


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval()
