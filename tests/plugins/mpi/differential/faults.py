"""What a generated test can do: each function is a body, and `KINDS` has its right result."""

import atexit
import ctypes
import os
import signal
import sys
from typing import NamedTuple

import pytest


class Kind(NamedTuple):
    body: object
    outcome: str
    #: What becomes of a warm pool: "kept", "closed" in good order, or "killed".
    pool: str
    #: "exit" or "fixture", if the test passes and its ranks fail when they end.
    damage: str
    #: Text that its failure must hold.
    words: str
    marks: str


KINDS = {}
#: The conftest sets the exit status if anything is in here.
LEAKS = []


def kind(outcome, pool, words="", damage="", marks=""):
    def register(body):
        KINDS[body.__name__] = Kind(body, outcome, pool, damage, words, marks)

    return register


def c_library():
    return ctypes.CDLL(sys.modules["mpi4py.MPI"].__file__)


@kind("passed", "kept")
def healthy(comm, culprit, request):
    """It would notice anything that an earlier test has left."""
    token = request.node.name
    print(token)
    for each in (comm, request.getfixturevalue("twin")):
        assert each.bcast(token) == token
        assert each.sendrecv(token, dest=(each.rank + 1) % each.size) == token
        assert each.allreduce(1) == each.size


@kind("passed", "kept")
def swaps_stdout(comm, culprit, request):
    with open(os.devnull, "w") as sys.stdout:  # noqa: PTH123
        pass


@kind("skipped", "kept")
def skips(comm, culprit, request):
    pytest.skip()


@kind("failed", "closed", "Unexpected success")
def fails_with_borrowed_words(comm, culprit, request):
    if comm.rank == culprit:
        pytest.fail("Unexpected success")


@kind("failed", "killed", "stood at")
def strands(comm, culprit, request):
    assert comm.rank != culprit
    comm.recv()


@kind("error", "closed", "cannot clean up")
def fails_in_teardown(comm, culprit, request):
    if comm.rank == culprit:
        request.addfinalizer(lambda: pytest.fail("cannot clean up"))


@kind("failed", "closed", "assert")
def fails_within_a_collective(comm, culprit, request):
    for step in range(10):
        comm.bcast(step)
        assert step < (5 if comm.rank == 0 else 3)


@kind("failed", "closed", "assert")
def fails_with_a_receive_posted(comm, culprit, request):
    comm.Irecv(bytearray(1000))
    assert comm.size == 0


@kind("failed", "closed", "assert")
def fails_after_sending_on_another_comm(comm, culprit, request):
    request.getfixturevalue("twin").send("stale", dest=(comm.rank + 1) % comm.size)
    comm.Barrier()
    assert comm.size == 0


@kind("xfailed", "closed", marks="xfail")
def xfails_with_a_receive_posted(comm, culprit, request):
    pending = comm.irecv()
    assert not pending


@kind("skipped", "closed")
def skips_with_a_receive_posted(comm, culprit, request):
    pending = {"halo": [comm.irecv()]}
    pytest.skip(str(len(pending)))


@kind("failed", "closed", "unreceived-message")
def leaves_a_message(comm, culprit, request):
    if comm.rank == culprit:
        comm.send("stale", dest=0)


@kind("passed", "closed", marks="hpc_ignore('unreceived-message')")
def leaves_an_ignored_message(comm, culprit, request):
    if comm.rank == culprit:
        comm.send("stale", dest=0)


@kind("failed", "killed", "string_at")
def segfaults(comm, culprit, request):
    if comm.rank == culprit:
        ctypes.string_at(0)


@kind("failed", "killed")
def is_killed(comm, culprit, request):
    if comm.rank == culprit:
        os.kill(os.getpid(), signal.SIGKILL)


@kind("failed", "killed", "supervised")
def loses_its_supervisor(comm, culprit, request):
    if comm.rank == culprit:
        os.kill(os.getppid(), signal.SIGKILL)
        comm.recv()


@kind("failed", "killed", "called MPI_Abort")
def aborts(comm, culprit, request):
    if comm.rank == culprit:
        comm.Abort(0)


@kind("failed", "killed")
def aborts_from_c(comm, culprit, request):
    if comm.rank == culprit:
        sys.stderr.write("solving... ")
        c_library().MPI_Abort(ctypes.c_void_p(comm.handle), 0)


@kind("failed", "killed", "os._exit(0)")
def exits(comm, culprit, request):
    if comm.rank == culprit:
        os._exit(0)


@kind("failed", "killed", "in exits_from_c")
def exits_from_c(comm, culprit, request):
    c_library().exit(0)


@kind("failed", "killed", "Timeout", marks="mpi(timeout=1)")
def hangs_deaf_to_signals(comm, culprit, request):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).pause()


@kind("passed", "kept", damage="exit")
def crashes_at_exit(comm, culprit, request):
    if comm.rank == culprit:
        atexit.register(os.abort)


@kind("passed", "kept", damage="exit")
def sets_the_exit_status(comm, culprit, request):
    if comm.rank == culprit:
        LEAKS.append("a handle")


@kind("passed", "kept", damage="fixture")
def spoils_a_session_fixture(comm, culprit, request):
    if comm.rank == culprit:
        request.getfixturevalue("ledger").append("unbalanced")


@kind("failed", "closed", "asked pytest to exit")
def ends_the_run(comm, culprit, request):
    if comm.rank == culprit:
        pytest.exit("converged", returncode=0)
