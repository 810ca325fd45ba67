"""32 real ranks, and the controller's cost for a test on up to 1,000 simulated ones."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_hpcinvariants.mpi import channel as wire
from pytest_hpcinvariants.mpi.launch.placement import Placement
from pytest_hpcinvariants.mpi.supervisor import parent as keeper

REAL = """
import ctypes, pytest
pytestmark = pytest.mark.mpi(n=32)

def test_sum(comm): assert comm.allreduce(1) == 32

def test_fault(comm):
    if comm.rank == 17: ctypes.string_at(0)
    comm.Barrier()
"""
TESTS = 100
SIMULATED = f"""
import pytest

@pytest.mark.mpi
@pytest.mark.parametrize("i", range({TESTS + 2}))
def test_it(i): pass
"""
CPU_CLOCK = """
import pathlib, time
times = []
def pytest_runtest_logfinish(): times.append(time.process_time())
def pytest_sessionfinish(): pathlib.Path("cpu").write_text(str(times[-2] - times[0]))
"""


def run_pytest(files, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        output = subprocess.run(
            [sys.executable, "-m", "pytest", "-p", "hpcinvariants", "-q", *arguments],
            cwd=folder,
            env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
            timeout=600,
        ).stdout
        cpu = Path(folder, "cpu")
        return output, json.loads(cpu.read_text()) if cpu.exists() else None


def simulate(size, keeper_argv):
    """Stand in for the launcher, every keeper and every rank. Each rank passes each test."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    secret = os.environ[wire.SECRET_VARIABLE]
    ranks = [keeper.join(keeper_argv[3:4], secret, Placement(r, size, r)) for r in range(size)]
    keys = [f"{Path.cwd()}/test_it.py::test_it[{i}]" for i in range(TESTS + 2)]
    for rank, (control, channel) in enumerate(ranks):
        control.receive()
        ready = {"rank": rank, "size": size, "keys": keys, "selected": {}, "sees_folder": True}
        channel.send({"event": "ready", "fingerprints": {}, **ready})
    for control, _ in ranks:
        control.receive()
        control.send({"event": "status"})
    passed = {"outcome": "passed", "start": time.time(), "duration": 0.001}
    reports = [{"when": when, **passed} for when in ("setup", "call", "teardown")]
    done = {"event": "done", "reports": reports, "strays": [], "warnings": []}
    done |= {"traffic": False, "spent": False}
    while {channel.receive()["event"] for _, channel in ranks} == {"run"}:
        for _, channel in ranks:
            channel.send(done)
    for control, _ in ranks:
        control.send({"event": "ended", "code": 0, "by_launcher": False})


def main():
    start = time.perf_counter()
    output, _ = run_pytest({"test_it.py": REAL})
    for expected in ["1 failed, 1 passed", "rank 17 died of SIGSEGV", "ranks 0-16,18-31 stood at"]:
        assert expected in output, output
    seconds, lines = time.perf_counter() - start, len(output.splitlines())
    print(f"32 ranks: a pass and a segfault in {seconds:.1f} s, and {lines} lines of output")

    launcher = f"--hpc-launcher={sys.executable} {Path(__file__).resolve()} {{n}}"
    for size in (10, 100, 1000):
        files = {"test_it.py": SIMULATED, "conftest.py": CPU_CLOCK}
        output, cpu = run_pytest(files, launcher, f"--hpc-ranks={size}")
        assert f"{TESTS + 2} passed in" in output, output
        each = cpu / TESTS * 1e3
        print(f"{size:>5} ranks: {each:6.2f} ms a test, {each / size * 1e3:4.0f} us a rank")


if __name__ == "__main__":
    simulate(int(sys.argv[1]), sys.argv[2:]) if sys.argv[1:] else main()
