"""Tests for which it depends on the command whether they run on ranks."""

import threading

import pytest
from mpi4py import MPI


def exchange():
    comm = MPI.COMM_WORLD
    assert comm.sendrecv(comm.rank, dest=1 - comm.rank) == 1 - comm.rank


@pytest.mark.deadline_race(schedules=2)
def test_threads(deadline_race):
    ready = threading.Event()
    threading.Timer(1, ready.set).start()
    with deadline_race.raced():
        assert ready.wait(30) or deadline_race.injected


@pytest.mark.mpi(n=2)
@pytest.mark.deadline_race
def test_ranks_by_our_marker():
    exchange()


@pytest.mark.parallel(nprocs=2)
@pytest.mark.deadline_race
def test_elsewhere_by_the_parallel_marker():
    exchange()


@pytest.mark.deadline_race
def test_elsewhere_by_hpc_all():
    exchange()
