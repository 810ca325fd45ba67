"""What a search between ranks costs, and how soon it finds bugs that plain runs hide.

Run it as: python benchmarks/races_ranks_speed.py [PLAIN_RUNS]

It runs itself under pytest. Each time is the best of many runs, which is the one that other
processes disturbed least. The bugs are those of the test suite.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

SUBJECTS = Path(__file__).resolve().parents[1] / "tests" / "plugins" / "races" / "ranks" / "cases"
BUGS = ["two_rounds", "waitany_index", "first_of_some", "lease"]
CALLS = 100
#: Plain runs take a sleep's seconds for these, or a thousand of them would take an hour.
SECOND = 0.001


def record(comm, name, seconds):
    if comm.rank == 0:
        with Path(os.environ["FIGURES"]).open("a") as figures:
            print(name, seconds, file=figures)


@pytest.mark.mpi(n=2)
@pytest.mark.parametrize(
    "mode", ["plain", pytest.param("raced", marks=pytest.mark.deadline_race(schedules=1))]
)
def test_ping_pong(comm, mode):
    for _ in range(10):
        start = time.clock_gettime(time.CLOCK_MONOTONIC)  # which stays real
        for _ in range(CALLS // 4):
            if comm.rank == 0:
                comm.send(0, dest=1)
            comm.recv(source=1 - comm.rank)
            if comm.rank == 1:
                comm.send(0, dest=0)
        record(comm, mode, (time.clock_gettime(time.CLOCK_MONOTONIC) - start) / CALLS)


@pytest.mark.mpi(n=[3, 8])
@pytest.mark.deadline_race(schedules=200)
def test_farm(comm):
    """Each task is two messages. 3 ranks have 6 tasks, and 8 ranks 21."""
    record(comm, f"farm{comm.size}", time.clock_gettime(time.CLOCK_MONOTONIC))
    if comm.rank:
        for _ in range(3):
            comm.send(comm.rank, dest=0)
            comm.recv(source=0)
        return
    for _ in range(3 * (comm.size - 1)):
        comm.send(None, dest=comm.recv())


@pytest.mark.mpi(n=3)
@pytest.mark.deadline_race
@pytest.mark.parametrize("name", BUGS)
def test_search(comm, name):
    import protocols

    getattr(protocols, name)(comm, bug=True)


@pytest.mark.mpi(n=3, timeout=600)
@pytest.mark.parametrize("name", BUGS)
def test_plain_runs(comm, name, monkeypatch):
    import protocols

    monkeypatch.setattr(time, "sleep", lambda seconds, real=time.sleep: real(seconds * SECOND))
    failures = 0
    for _ in range(int(os.environ["PLAIN_RUNS"])):
        try:
            getattr(protocols, name)(comm, bug=True)
        except AssertionError:
            failures += 1
        comm.Barrier()
    record(comm, name, comm.allreduce(failures))


def main():
    runs = sys.argv[1] if sys.argv[1:] else "1000"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "figures")
        env = {**os.environ, "FIGURES": str(file), "PLAIN_RUNS": runs, "PYTHONPATH": str(SUBJECTS)}
        command = [sys.executable, "-m", "pytest", __file__, "-q", "-p", "no:cacheprovider"]
        output = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=900
        ).stdout
        figures = {}
        for name, value in map(str.split, file.read_text().splitlines()):
            figures.setdefault(name, []).append(float(value))
    print(f"added to a call: {(min(figures['raced']) - min(figures['plain'])) * 1e3:.3f} ms")
    for size in (3, 8):
        starts = figures[f"farm{size}"]
        best = min(later - start for start, later in zip(starts, starts[10:], strict=False))
        print(f"{size} ranks, {6 * (size - 1)} messages: {10 / best:.0f} schedules a second")
    for name in BUGS:
        schedules = re.search(
            rf"_ test_search\[{name}\] _.*?\n(\d+) schedules?,", output, re.DOTALL
        )
        shown = f"{figures[name][0]:.0f} of {runs} plain runs"
        print(f"{name}: found in {schedules[1]} schedules; shown by {shown}")


if __name__ == "__main__":
    main()
