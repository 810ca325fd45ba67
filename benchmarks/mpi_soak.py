"""200 faults and passes in one run, with every core kept busy.

Checks each result and that no process is left, and shows the controller's open files and memory.
Then times how long ranks that hold the GIL outlive a pytest that is interrupted or killed.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = """
import ctypes, os, random, signal, pytest

FAULTS = {
    "assertion": lambda comm: pytest.fail("wrong"),
    "segfault": lambda comm: ctypes.string_at(0),
    "sigkill": lambda comm: os.kill(os.getpid(), signal.SIGKILL),
    "abort": lambda comm: comm.Abort(0),
    "exit": lambda comm: os._exit(0),
    "stray": lambda comm: comm.send(1, dest=0, tag=9),
    "hang": lambda comm: ctypes.PyDLL(None).pause(),
}
choose = random.Random(0).choice
KINDS = [choose(list(FAULTS)) if i % 2 else "pass" for i in range(200)]

@pytest.mark.mpi(n=2)
@pytest.mark.parametrize("kind", [
    pytest.param(kind, marks=[pytest.mark.mpi(timeout=1)] * (kind == "hang")) for kind in KINDS
])
def test_it(comm, kind):
    if comm.rank == 1 and kind != "pass":
        FAULTS[kind](comm)
    assert comm.allreduce(1) == 2
"""
WATCHER = """
import json, os, pathlib
samples = []

def pytest_runtest_logreport(report):
    if report.when == "call":
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
        memory = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
        samples.append([report.nodeid, report.outcome, len(os.listdir("/proc/self/fd")), memory])

def pytest_sessionfinish():
    if len(samples) > 1:
        pathlib.Path("samples").write_text(json.dumps(samples))
"""
STUCK = """
import ctypes, pytest

@pytest.mark.mpi(n=4, timeout=120)
def test_it(comm):
    open(f"stuck{comm.rank}", "w").close()
    while True:
        ctypes.PyDLL(None).pause()
"""
MAX_ORPHAN_SECONDS = 5


@contextlib.contextmanager
def running_pytest(**files):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for stem, source in files.items():
            (folder / f"{stem}.py").write_text(source)
        with subprocess.Popen(
            [sys.executable, "-m", "pytest", "-p", "hpcinvariants", "-q"],
            cwd=folder,
            env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdout=subprocess.DEVNULL,
        ) as process:
            try:
                yield process, folder
            finally:
                process.kill()


def seconds_until(condition):
    start = time.perf_counter()
    while not condition():
        if time.perf_counter() - start > 60:
            raise TimeoutError
        time.sleep(0.02)
    return time.perf_counter() - start


def processes_in(folder):
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if link.readlink() == folder:
                yield link.parent.name


def mixed_faults():
    start = time.perf_counter()
    with running_pytest(test_it=TESTS, conftest=WATCHER) as (process, folder):
        process.wait(3600)
        orphans = list(processes_in(folder))
        samples = json.loads((folder / "samples").read_text())
    wrong = [test for test, outcome, _, _ in samples if ("[pass" in test) != (outcome == "passed")]
    print(f"{len(samples)} tests in {time.perf_counter() - start:.0f} s")
    print(f"wrong results: {wrong}; processes left: {orphans}")
    for label, part in [("first 20", samples[:20]), ("last 20", samples[-20:])]:
        files, memory = max(s[2] for s in part), max(s[3] for s in part)
        print(f"{label} tests: at most {files} open files and {memory:.1f} MiB")
    return len(samples) == 200 and not wrong and not orphans


def ranks_end_after(number):
    with running_pytest(test_it=STUCK) as (process, folder):
        seconds_until(lambda: len(list(folder.glob("stuck?"))) == 4)
        process.send_signal(number)
        seconds = seconds_until(lambda: not any(processes_in(folder)))
    print(f"{number.name}: all gone in {seconds:.2f} s (target: at most {MAX_ORPHAN_SECONDS})")
    return seconds <= MAX_ORPHAN_SECONDS


def main():
    # A shell's background job ignores SIGINT, and pytest would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        for _ in range(os.cpu_count()):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        signals = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
        results = [mixed_faults(), *map(ranks_end_after, signals)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
