"""What each MPI plugin makes of the same faults, on 2 ranks. It needs pip or uv for the peers."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from mpi_soak import processes_in
from mpi_speed import ENVIRONMENT, MPI, PYTEST, install_peer

TEST = """
import atexit, ctypes, os, pytest

@pytest.mark.{marker}
def test_fault():
    from mpi4py import MPI
    comm = MPI.COMM_WORLD
    if comm.rank == 1:
        {fault}
    comm.allreduce(1)

@pytest.mark.{marker}
def test_healthy():
    open("went-on", "w").close()
"""
FAULTS = {
    "one rank raises": "raise ValueError",
    "segfault": "ctypes.string_at(0)",
    "Abort(0)": "comm.Abort(0)",
    "stray message": "comm.send(1, dest=0)",
    "abort at exit": "atexit.register(os.abort)",
}
#: The marker, the plugin's module and the command.
TOOLS = {
    "pytest-hpcinvariants": ("mpi(n=2)", "pytest_hpcinvariants", PYTEST),
    "pytest-mpi": ("mpi", "pytest_mpi", MPI.command(2, [*PYTEST, "--with-mpi"], None)),
    "mpi-pytest": ("parallel(2)", "pytest_mpi.plugin", PYTEST),
    "pytest-isolate-mpi": ("mpi(ranks=2)", "pytest_isolate_mpi._plugin", PYTEST[:-1]),
}
PATIENCE = 30


def outcome(folder, command, environment):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=environment, **quiet) as process:
        try:
            code = process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            return f"still running after {PATIENCE} s"
        finally:
            for pid in processes_in(folder):  # nothing but this run works in that folder
                with contextlib.suppress(OSError):
                    os.kill(int(pid), signal.SIGKILL)
    went_on = (folder / "went-on").exists()
    return f"exit code {code}, next test {'run' if went_on else 'not run'}"


def main():
    with tempfile.TemporaryDirectory() as root:
        for tool in sys.argv[1:] or TOOLS:
            marker, module, command = TOOLS[tool]
            if module != "pytest_hpcinvariants":
                install_peer(tool, f"{root}/{tool}")
            environment = {**ENVIRONMENT, "PYTHONPATH": f"{root}/{tool}", "PYTEST_PLUGINS": module}
            print(tool)
            for name, fault in {"no fault": "pass", **FAULTS}.items():
                folder = Path(tempfile.mkdtemp(dir=root)).resolve()
                (folder / "test_it.py").write_text(TEST.format(marker=marker, fault=fault))
                print(f"  {name:<18}{outcome(folder, command, environment)}", flush=True)


if __name__ == "__main__":
    main()
