import re

TESTS = """
import time
import pytest
from mpi4py import MPI

pytestmark = [pytest.mark.mpi(n=3), pytest.mark.bandwidth(limit="1 MB/s", across_ranks=True)]

CLOCKS = {
    "default": None,
    "wtime": MPI.Wtime,
    "skewed": lambda: time.time() + 1000 * MPI.COMM_WORLD.rank,
}

@pytest.mark.parametrize("nbytes", [300_000, 400_000])
def test_simulated(bandwidth, nbytes):
    bandwidth.record(nbytes, 0, 1)

def test_own_links(bandwidth, comm):
    if comm.rank == 0:
        bandwidth.record(1, 0, 1)
    bandwidth.link("nic", limit=100, across_ranks=False).record(100, 0, 1)

def test_shared_link(bandwidth):
    bandwidth.record(1, 0, 1)
    bandwidth.link("disk", limit=100).record(100, 0, 1)

def test_nothing(): pass

@pytest.mark.bandwidth(limit="1 MB/s")
def test_idle_rank(bandwidth, comm):
    if comm.rank:
        bandwidth.record(1, 0, 1)

@pytest.mark.parametrize("hosts", ["one", "many"])
@pytest.mark.parametrize("clock", CLOCKS)
def test_turns(bandwidth, comm, clock, hosts):
    if CLOCKS[clock]:
        bandwidth.use_clock(CLOCKS[clock])
    for turn in range(comm.size):
        if turn == comm.rank:
            with bandwidth.transfer(10_000):
                time.sleep(0.01)
        comm.Barrier()

@pytest.mark.parametrize("hosts", ["one", "many"])
@pytest.mark.parametrize("clock", CLOCKS)
def test_at_once(bandwidth, comm, clock, hosts):
    read = CLOCKS[clock] or time.perf_counter
    if clock == "skewed":
        bandwidth.use_clock(read)
    start = read()
    # However busy the machine is, outlast the ranks' lag and the barriers that tied their clocks.
    comm.Barrier()
    time.sleep(2 * max(comm.allgather(time.perf_counter() - pytest.setup_began)) + 0.02)
    end = read()
    bandwidth.record(0.99e6 * (end - start), start, end)
"""
CONFTEST = """
import os, time, pytest
from pytest_hpcinvariants.bandwidth import clocks

real_host, real_clock = clocks._host, time.perf_counter

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_setup(item):
    # Each rank poses as a host, with a monotonic clock of its own.
    many = "many" in item.name
    clocks._host = (lambda: str(os.getpid())) if many else real_host
    time.perf_counter = (lambda: real_clock() + 100 * (os.getpid() % 97)) if many else real_clock
    pytest.setup_began = time.perf_counter()
    return (yield)
"""


def test_ranks_share_one_ceiling_whatever_their_clocks(run, pytester):
    pytester.makeconftest(CONFTEST)
    result = run(TESTS, "-rf")
    result.assert_outcomes(passed=8, failed=10)
    failed = re.findall(r"^FAILED test_it.py::(\S+)", result.stdout.str(), re.MULTILINE)
    assert failed[:4] == [
        "test_simulated[400000]",
        "test_shared_link",
        "test_nothing",
        "test_idle_rank",
    ]
    assert all(name.startswith("test_at_once") for name in failed[4:])
    result.stdout.fnmatch_lines(
        [
            "*[[]bandwidth-ceiling] 3 transfers moved 1.14 MiB in 1.00 s*",
            "*#2 *|=*=|*rank 2  test_it.py:*",
            "*[[]bandwidth-ceiling] link 'disk': 3 transfers*",
            "*[[]nothing-checked] no transfer finished*",
            "*If only some of them transfer, give across_ranks=True.",
            "findings: 8 [[]bandwidth-ceiling], 2 [[]nothing-checked]",
        ]
    )
