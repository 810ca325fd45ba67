"""Times trivial 4-rank tests beside a bare mpiexec, and beside mpi-pytest launching each test.

Run it in an environment with only this package and an MPI; it needs pip or uv for the peer.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_hpcinvariants.mpi.launch import vendors as launcher

TESTS = """
import pytest
from mpi4py import MPI

@pytest.mark.{marker}
@pytest.mark.parametrize("i", range({count}))
def test_sum(i):
    assert MPI.COMM_WORLD.allreduce(1) == 4
"""
PYTEST = [sys.executable, "-m", "pytest", "-q"]
MPI = launcher.find_installation(os.environ)
# The bare mpiexec gets the same tuning of MPI as our pools do.
ENVIRONMENT = {**os.environ, **launcher.PERMISSIONS, **MPI.defaults(one_host=True)}
ENVIRONMENT |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
ENVIRONMENT |= {"PATH": f"{Path(MPI.launcher).parent}{os.pathsep}{os.environ['PATH']}"}
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)


def suite(root, marker, count, command, **variables):
    folder = Path(tempfile.mkdtemp(dir=root))
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = mpi")
    (folder / "test_sum.py").write_text(TESTS.format(marker=marker, count=count))

    def run():
        start = time.perf_counter()
        environment = {**ENVIRONMENT, **variables}
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
        )
        assert f"{count} passed" in done.stdout, done.stdout + done.stderr
        return time.perf_counter() - start

    return run


def install_peer(name, folder):
    uv = shutil.which("uv")
    installer = [uv, "pip", "install"] if uv else [sys.executable, "-m", "pip", "install"]
    subprocess.run([*installer, "-q", "--no-deps", "--target", folder, name], check=True)


def medians(runs, rounds):
    """In turns, so that noise falls on all alike. A first round only fills the caches."""
    times = [[run() for run in runs] for _ in range(rounds + 1)][1:]
    return map(statistics.median, zip(*times, strict=True))


def main():
    with tempfile.TemporaryDirectory() as root:
        commands = [[*PYTEST, "-p", "hpcinvariants"], MPI.command(4, PYTEST, None)]
        print(MPI.vendor.name, MPI.version)
        ours, bare = medians([suite(root, "mpi(n=4)", 200, c) for c in commands], 9)
        print(
            f"200 tests: {ours:.2f} s, bare {bare:.2f} s: {ours / bare:.2f} (target: at most 1.3)"
        )
        many, bare = medians([suite(root, "mpi(n=4)", 2000, c) for c in commands], 1)
        print(f"2,000 tests: {many:.2f} s, bare {bare:.2f} s: {many / bare:.2f}")
        print(f"2,000 over 200 tests: {many / ours:.1f} (target: at most 10)")

        install_peer("mpi-pytest", f"{root}/peer")
        variables = {"PYTHONPATH": f"{root}/peer", "PYTEST_PLUGINS": "pytest_mpi.plugin"}
        # It launches each test anew, so a tenth of the tests tells the time for all.
        peer = 10 * suite(root, "parallel(4)", 20, PYTEST, **variables)()
        print(f"mpi-pytest: {peer:.0f} s, {peer / ours:.0f} times ours (target: at least 60)")


if __name__ == "__main__":
    main()
