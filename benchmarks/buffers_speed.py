"""Time and memory of snapshots at 256 MiB, against a memcpy in the same run, and of `part=`.

Run it as: python benchmarks/buffers_speed.py
"""

import contextlib
import ctypes
import resource
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from timing import best_time

from pytest_hpcinvariants import InvariantError
from pytest_hpcinvariants.buffers import Snapshot
from pytest_hpcinvariants.units import format_duration, format_size

SHAPE = (8192, 4096)
RANKS = 4


def traced(function):
    """The function's result, the memory that it still holds, and its peak."""
    tracemalloc.start()
    result = function()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return result, held, peak


def message_of(snapshot):
    try:
        snapshot.assert_unchanged()
    except InvariantError as error:
        return error.findings[0].message
    raise SystemExit("a change was missed")


def snapshots():
    wide = np.random.default_rng(0).random((SHAPE[0], 2 * SHAPE[1]))
    strided = wide[:, ::2]
    array = strided.copy()
    target = array.copy()
    memcpy = best_time(lambda: ctypes.memmove(target.ctypes.data, array.ctypes.data, array.nbytes))
    print(f"\nmemcpy of {format_size(array.nbytes)}: {format_duration(memcpy)}\n")
    print(f"{'':<28}{'time':>9}{'x memcpy':>10}{'temporaries':>13}")

    def row(label, function):
        seconds, peak = best_time(function), format_size(traced(function)[2])
        print(f"{label:<28}{format_duration(seconds):>9}{seconds / memcpy:>10.2f}{peak:>13}")

    row("contiguous, C order", Snapshot(array).assert_unchanged)
    row("contiguous, Fortran order", Snapshot(array.T).assert_unchanged)
    row("contiguous, uint8", Snapshot(array.view("u1")).assert_unchanged)
    row("every second column", Snapshot(strided).assert_unchanged)
    snapshot = Snapshot(array)
    array[0] += 1
    row("a changed row, ignored", lambda: snapshot.assert_unchanged(ignore=0))
    array += 1
    row("failing, all items changed", lambda: message_of(snapshot))

    hashed, held, _ = traced(lambda: Snapshot(array, digest=True))
    row("digest=True", hashed.assert_unchanged)
    arrays = {f"field {i}": rows for i, rows in enumerate(np.split(array, 1024))}
    row("1,024 arrays in a dict", Snapshot(arrays).assert_unchanged)
    row("the same, digest=True", Snapshot(arrays, digest=True).assert_unchanged)
    print(f"\ndigest=True holds {format_size(held)}, {held / array.nbytes:.3%}")
    array[5000, 7] += 1
    print("after a write to [5000, 7]:", *message_of(hashed).splitlines()[:2])


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_part(buffers, comm, change):
    """On a rank: note how far the resident memory grows, from before the part exists."""
    buffers.assert_stored(np.zeros(1), "warm-up", part=np.s_[comm.rank : comm.rank + 1])
    before, width = peak_memory(), SHAPE[1] // comm.size
    mine = np.full((SHAPE[0], width), 1.0 + change)
    with pytest.raises(InvariantError) if change else contextlib.nullcontext():
        buffers.assert_stored(mine, "u", part=np.s_[:, comm.rank * width : (comm.rank + 1) * width])
    ratios = comm.gather((peak_memory() - before) / mine.nbytes)
    if ratios:
        Path("ratios.txt").write_text(", ".join(f"{ratio:.2f}" for ratio in ratios))


def parts():
    print(f"part=, in {RANKS} blocks of columns: each rank's peak memory over its part's size")
    runs = [("updating", 0, ["--hpc-update-snapshots"]), ("passing", 0, []), ("failing", 1, [])]
    with tempfile.TemporaryDirectory() as folder:
        for label, change, options in runs:
            Path(folder, "test_part.py").write_text(
                f"import sys, pytest; sys.path.append({str(Path(__file__).resolve().parent)!r})\n"
                "from buffers_speed import measure_part\n"
                f"@pytest.mark.mpi(n={RANKS})\n"
                f"def test_part(buffers, comm): measure_part(buffers, comm, {change})\n"
            )
            command = [sys.executable, "-B", "-m", "pytest", *options]
            subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=300)
            print(f"{label:<28}{Path(folder, 'ratios.txt').read_text()}")


if __name__ == "__main__":
    parts()  # First, since a child process starts with the peak of its parent.
    snapshots()
