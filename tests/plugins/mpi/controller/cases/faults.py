"""Each way in which a test on ranks can go wrong. test_results.py runs these."""

import atexit
import ctypes
import os
import signal
import sys

import pytest

pytestmark = pytest.mark.mpi(n=3)


def strand_all_but(comm, culprit):
    """Returns on the culprit alone, once the others are sure to be at the line that blocks."""
    if comm.rank != culprit:
        comm.sendrecv(None, dest=culprit, source=culprit)
    for _ in range(comm.size - 1):
        comm.recv()


@pytest.fixture
def broken_on_rank_1(comm):
    comm.Barrier()
    if comm.rank == 1:
        raise OSError("no mesh file")


@pytest.fixture
def bad_teardown_on_rank_2(comm):
    yield
    strand_all_but(comm, 2)
    raise OSError("cannot unlink")


def receive_from_neighbour(comm):
    return comm.recv(source=(comm.rank + 1) % comm.size)


def test_assertion_on_one_rank(comm):
    print("hello from", comm.rank)
    assert comm.rank != 2


def test_two_kinds_of_failure(comm):
    comm.Barrier()
    if comm.rank == 1:
        raise KeyError("odd one out")
    assert comm.rank == 99


def test_raise_while_others_wait(comm):
    comm.Barrier()
    if comm.rank == 1:
        raise ValueError("boom")
    comm.Barrier()


def test_fixture_error_while_others_wait(comm, broken_on_rank_1):
    comm.Barrier()


def test_teardown_error_while_others_wait(bad_teardown_on_rank_2):
    pass


def test_segfault(comm):
    strand_all_but(comm, 1)
    print("about to read address 0")
    ctypes.string_at(0)


def test_sigkill(comm):
    strand_all_but(comm, 2)
    os.kill(os.getpid(), signal.SIGKILL)


def test_abort_0(comm):
    if comm.rank == 2:
        comm.Abort(0)


def test_abort_0_from_c(comm):
    if comm.rank == 2:
        library = ctypes.CDLL(sys.modules["mpi4py.MPI"].__file__)
        library.MPI_Abort(ctypes.c_void_p(comm.handle), 0)


def test_os_exit_0(comm):
    if comm.rank == 0:
        os._exit(0)


def test_exit_0_from_c(comm):
    if comm.rank == 1:
        ctypes.CDLL(None).exit(0)


@pytest.mark.mpi(timeout=2)
def test_deadlock_with_the_gil_held(comm):
    while comm.rank == 0:
        ctypes.PyDLL(None).pause()
    receive_from_neighbour(comm)


def test_stray_message(comm):
    if comm.rank == 0:
        comm.Send(b"12345", dest=2, tag=7)


def test_all_skip():
    pytest.skip("no GPU")


def test_some_skip(comm):
    if comm.rank:
        pytest.skip("only the root writes")


@pytest.mark.mpi(timeout=2)
def test_some_skip_and_the_rest_block(comm):
    if comm.rank == 1:
        pytest.skip("no input here")
    comm.Barrier()


def test_binary_flood(comm):
    os.write(1, bytes(range(256)) * 20_000)
    assert comm.rank < 0


@pytest.mark.xfail(strict=True)
def test_strict_xfail_on_one_rank(comm):
    assert comm.rank != 1


@pytest.mark.xfail(strict=True, reason="should fail")
def test_strict_xfail_that_passes():
    pass


@pytest.mark.xfail(strict=True)
def test_xfail_of_a_crash(comm):
    os.abort()


@pytest.mark.xfail(strict=True)
@pytest.mark.mpi(timeout=1)
def test_xfail_of_a_timeout(comm):
    receive_from_neighbour(comm)


@pytest.mark.xfail(raises=KeyError)
def test_xfail_of_something_else(comm):
    os.abort()


@pytest.mark.mpi(isolate=True)
def test_isolated_abort_at_exit(comm):
    if comm.rank == 1:
        atexit.register(os.abort)
