"""Ranks that disagree on when to stop. Under a bare mpiexec the first test hangs CI."""

import pytest
from mpi4py import MPI


def solve_with_local_test(comm):
    residual = 10.0**comm.rank
    while residual > 1e-3:  # the bug: each rank looks only at its own residual
        residual /= 10
        total = comm.allreduce(residual)
    return total


def solve_with_global_test(comm):
    residual = 10.0**comm.rank
    while comm.allreduce(residual, MPI.MAX) > 1e-3:
        residual /= 10
    return comm.allreduce(residual)


@pytest.mark.mpi(n=4)
@pytest.mark.parametrize(
    "solve",
    [
        pytest.param(solve_with_local_test, marks=pytest.mark.xfail(strict=True)),
        solve_with_global_test,
    ],
)
def test_the_solver_converges(comm, solve):
    assert solve(comm) < 2e-3
