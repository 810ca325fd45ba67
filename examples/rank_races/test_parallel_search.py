"""A race between ranks, and its repair. Run it with `--runxfail` to see the report."""

import pytest
from parallel_search import first_hit

from pytest_hpcinvariants import InvariantError

BLOCKS = [range(1, 3), range(3, 8), range(8, 16), range(16, 30)]


def is_multiple_of_7(number):
    return number % 7 == 0


@pytest.mark.mpi(n=3)
def test_a_plain_run_takes_the_lucky_order(comm):
    hit = first_hit(comm, BLOCKS, is_multiple_of_7, repaired=False)
    assert comm.rank != 0 or hit in (7, 14)  # It is 7, on all but a very busy machine.


@pytest.mark.xfail(raises=InvariantError, strict=True, reason="a later block can report first")
@pytest.mark.mpi(n=3)
@pytest.mark.deadline_race
def test_the_bug(comm):
    hit = first_hit(comm, BLOCKS, is_multiple_of_7, repaired=False)
    assert comm.rank != 0 or hit == 7


@pytest.mark.mpi(n=3)
@pytest.mark.deadline_race
def test_the_repair(comm):
    hit = first_hit(comm, BLOCKS, is_multiple_of_7, repaired=True)
    assert comm.rank != 0 or hit == 7
