"""Runs things on MPI ranks, and checks a communicator."""

from pytest_hpcinvariants.mpi.sanity import check_comm

__all__ = ["check_comm"]
