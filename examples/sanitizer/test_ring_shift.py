"""Three bugs that pass at test sizes and fail in production, each beside its repair.

To see the findings in full: pytest --runxfail test_ring_shift.py
"""

import numpy as np
import pytest

pytestmark = pytest.mark.mpi(n=2, sanitize=True)


def neighbours(comm):
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def shift_by_send_then_receive(comm, block):
    """Hangs as soon as the block is too large for MPI to buffer."""
    left, right = neighbours(comm)
    received = np.empty_like(block)
    comm.Send(block, dest=right)
    comm.Recv(received, source=left)
    return received


def shift_and_clear_too_soon(comm, block):
    """A large block is sent from where it lies, so the neighbour may get zeros."""
    left, right = neighbours(comm)
    received = np.empty_like(block)
    request = comm.Isend(block, dest=right)
    block[...] = 0
    comm.Recv(received, source=left)
    request.Wait()
    return received


def shift_into_c_order(comm, block):
    """Scrambles a Fortran-ordered block, which a block of equal values cannot show."""
    left, right = neighbours(comm)
    received = np.empty(block.shape)
    comm.Sendrecv(block, dest=right, recvbuf=received, source=left)
    return received


def shift(comm, block):
    left, right = neighbours(comm)
    received = np.empty_like(block)
    comm.Sendrecv(block, dest=right, recvbuf=received, source=left)
    return received


def caught(function, rule):
    return pytest.param(function, marks=pytest.mark.xfail(strict=True, reason=rule))


@pytest.mark.parametrize(
    "function",
    [
        caught(shift_by_send_then_receive, "deadlock"),
        caught(shift_and_clear_too_soon, "buffer-in-flight"),
        caught(shift_into_c_order, "order-mismatch"),
        shift,
    ],
)
def test_each_rank_gets_the_block_from_its_left(comm, function):
    block = np.full((2, 3), comm.rank + 1.0, order="F")
    assert (function(comm, block) == neighbours(comm)[0] + 1).all()
