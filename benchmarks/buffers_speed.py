"""Time and memory of snapshots at 256 MiB, against a memcpy in the same run.

Run it as: python benchmarks/buffers_speed.py
"""

import ctypes
import tracemalloc

import numpy as np
from timing import best_time

from pytest_hpcinvariants import InvariantError
from pytest_hpcinvariants.buffers import Snapshot
from pytest_hpcinvariants.units import format_duration, format_size

SHAPE = (8192, 4096)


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


def main():
    wide = np.random.default_rng(0).random((SHAPE[0], 2 * SHAPE[1]))
    strided = wide[:, ::2]
    array = strided.copy()
    target = array.copy()
    memcpy = best_time(lambda: ctypes.memmove(target.ctypes.data, array.ctypes.data, array.nbytes))
    print(f"memcpy of {format_size(array.nbytes)}: {format_duration(memcpy)}\n")
    print(f"{'':<28}{'time':>9}{'x memcpy':>10}{'temporaries':>13}  target")

    def row(label, function, goal="no array-sized temporary"):
        seconds, peak = best_time(function), format_size(traced(function)[2])
        print(
            f"{label:<28}{format_duration(seconds):>9}{seconds / memcpy:>10.2f}{peak:>13}  {goal}"
        )

    row("contiguous, C order", Snapshot(array).assert_unchanged, "at most 2 x memcpy")
    row("contiguous, Fortran order", Snapshot(array.T).assert_unchanged, "at most 2 x memcpy")
    row("contiguous, uint8", Snapshot(array.view("u1")).assert_unchanged, "at most 2 x memcpy")
    row("every second column", Snapshot(strided).assert_unchanged)
    snapshot = Snapshot(array)
    array[0] += 1
    row("a changed row, ignored", lambda: snapshot.assert_unchanged(ignore=0))
    array += 1
    row("failing, all items changed", lambda: message_of(snapshot))

    hashed, held, _ = traced(lambda: Snapshot(array, digest=True))
    row("digest=True", hashed.assert_unchanged)
    print(f"\ndigest=True holds {format_size(held)}, {held / array.nbytes:.3%} (target: under 5%)")
    array[5000, 7] += 1
    print("after a write to [5000, 7]:", *message_of(hashed).splitlines()[:2])


if __name__ == "__main__":
    main()
