"""What every family may know, and say, about the rank that its test runs on."""

from __future__ import annotations

import dataclasses

import pytest


@dataclasses.dataclass(frozen=True)
class World:
    """This process's place among the ranks."""

    rank: int
    size: int


#: Present in `config.stash` while this process runs a test as a rank.
WORLD = pytest.StashKey[World]()
#: Set on a rank by a check that knows of MPI traffic which could reach a later test.
LEFT_TRAFFIC = pytest.StashKey[bool]()
#: Set with it if that traffic is half a collective, which nothing can clear away.
LEFT_COLLECTIVE = pytest.StashKey[bool]()
