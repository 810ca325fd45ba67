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

from pytest_hpcinvariants.mpi import launcher

TESTS = """
import pytest
from mpi4py import MPI

@pytest.mark.{marker}
@pytest.mark.parametrize("i", range({count}))
def test_sum(i):
    assert MPI.COMM_WORLD.allreduce(1) == 4
"""
ROUNDS = 7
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


def main():
    with tempfile.TemporaryDirectory() as root:
        ours = [*PYTEST, "-p", "hpcinvariants"]
        runs = {
            "ours": suite(root, "mpi(n=4)", 200, ours),
            "bare": suite(root, "mpi(n=4)", 200, MPI.command(4, PYTEST, None)),
            "ours 2,000": suite(root, "mpi(n=4)", 2000, ours),
            "bare 2,000": suite(root, "mpi(n=4)", 2000, MPI.command(4, PYTEST, None)),
        }
        # In turns, so that noise falls on all alike. The first round only fills the caches.
        rounds = [[run() for run in runs.values()] for _ in range(ROUNDS + 1)][1:]
        median = dict(zip(runs, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        print(f"{MPI.vendor.name} {MPI.version}, 200 tests, median of {ROUNDS} runs")
        for name, seconds in median.items():
            print(f"  {name:<12}{seconds:6.2f} s")
        print(
            f"ours / bare:            {median['ours'] / median['bare']:.2f} (target: at most 1.3)"
        )
        print(f"the same at 2,000:      {median['ours 2,000'] / median['bare 2,000']:.2f}")
        print(f"2,000 / 200 tests:      {median['ours 2,000'] / median['ours']:.1f} (at most 10)")
        if "--quick" not in sys.argv:
            install_peer("mpi-pytest", f"{root}/peer")
            variables = {"PYTHONPATH": f"{root}/peer", "PYTEST_PLUGINS": "pytest_mpi.plugin"}
            peer = suite(root, "parallel(4)", 200, PYTEST, **variables)()
            print(f"mpi-pytest, run once:   {peer:.0f} s")
            print(f"mpi-pytest / ours:      {peer / median['ours']:.0f} (target: at least 60)")


if __name__ == "__main__":
    main()
