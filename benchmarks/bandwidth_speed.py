"""Times the ceiling check, the stress search, observing a call, and reading or refusing a trace.

Each is CPU time, beside a yardstick from the same run where there is one. Name parts to run only
those: check, stress, observe, mpi, traces.
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import simpy
from timing import best_time

from pytest_hpcinvariants.bandwidth import Ceiling, Recorder, SharedLink, Transfers, read_trace

LIMIT = 100e9


def trace(shape, count):
    """Transfers in random order that keep a link about full."""
    generator = np.random.default_rng(0)
    nbytes = generator.integers(1, 2**20, count).astype(float)
    sent = np.cumsum(nbytes) / LIMIT
    start, end = sent - nbytes / LIMIT, sent
    in_flight = {"one at a time": 0, "100 in flight": 100, "all in flight": count}[shape]
    start = start - generator.uniform(0, in_flight * 2**19 / LIMIT, count)
    end = end + generator.uniform(0, in_flight * 2**19 / LIMIT, count)
    order = generator.permutation(count)
    return start[order], end[order], nbytes[order]


def time_check(columns):
    return best_time(lambda: Ceiling(LIMIT).check(Transfers(*columns)).raise_for_errors(), 3)


def time_link(count):
    def run():
        env = simpy.Environment()
        link = SharedLink(env, LIMIT, "20 ms")
        for size in range(count):
            link.transfer(size + 1)
        env.run()

    return best_time(run, 2) / count


def check():
    print("1,000,000 transfers   check    / argsort   / 100,000")
    for shape in ("one at a time", "100 in flight", "all in flight"):
        large = trace(shape, 1_000_000)
        seconds, tenth = time_check(large), time_check(trace(shape, 100_000))
        argsort = best_time(lambda start=large[0]: np.argsort(start, kind="stable"), 3)
        print(f"{shape:20}{seconds:6.2f} s{seconds / argsort:12.1f}{seconds / tenth:12.1f}")


def stress():
    recorder = Recorder(Ceiling(LIMIT, "20 ms"))
    seconds = best_time(
        lambda: recorder.stress(lambda env: SharedLink(env, LIMIT, "20 ms").transfer), 3
    )
    print(f"stress on SharedLink: {seconds:.2f} s")
    for count in (1000, 100_000):
        print(f"SharedLink, {count:,} at once: {time_link(count) * 1e6:.1f} us a transfer")


def microseconds(call, count=10_000):
    return best_time(lambda: [call() for _ in range(count)]) / count * 1e6


class Device:
    def plain(self, data):
        pass

    def generator(self, data):
        yield

    async def coroutine(self, data):
        pass


def observe():
    recorder, device = Recorder(), Device()

    def by_hand():
        with recorder.transfer(4096):
            pass

    print(f"recording with `with`: {microseconds(by_hand):.1f} us a transfer")
    calls = {
        "plain": lambda: device.plain(b"data"),
        "generator": lambda: list(device.generator(b"data")),
        "coroutine": lambda: list(device.coroutine(b"data").__await__()),
    }
    for name, call in calls.items():
        before = microseconds(call)
        recorder.observe(device, name, nbytes=len)
        print(f"observe adds to a {name} call: {microseconds(call) - before:.1f} us")
    recorder.close()


def mpi():
    from mpi4py import MPI

    from pytest_hpcinvariants.bandwidth.traffic.listener import TrafficListener
    from pytest_hpcinvariants.bandwidth.traffic.log import TrafficLog

    comm, data, into = MPI.COMM_SELF, np.zeros(8), np.zeros(8)
    patterns = {
        "Isend, Recv, Wait": (3, lambda: (comm.Isend(data, 0), comm.Recv(into))[0].Wait()),
        "Sendrecv": (1, lambda: comm.Sendrecv(data, 0, recvbuf=into)),
        "Allreduce": (1, lambda: comm.Allreduce(data, into)),
    }
    for name, (count, pattern) in patterns.items():
        before = microseconds(pattern)
        with TrafficListener(TrafficLog()).listen():
            added = (microseconds(pattern) - before) / count
        print(f'observe="mpi" adds to {name}: {added:.1f} us a call')


REFUSE = """
import resource, sys
from pytest_hpcinvariants.bandwidth import read_trace
try:
    read_trace(sys.argv[1])
except ValueError:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(f"{usage.ru_utime + usage.ru_stime:.1f} s, {int(peak.split()[1]) / 1024:.0f} MiB")
"""


def traces():
    rows = "".join(f"{i / 1e3:.6f},{(i + 1) / 1e3:.6f},{4096 + i}\n" for i in range(10_000)) * 100
    named = rows.replace("\n", ",write\n")
    forms = {
        "plain": (f"start,end,bytes\n{rows}", {}),
        "selected by a text column": (
            f"start,end,bytes,direction\n{named}",
            {"direction": "write"},
        ),
        "semicolons, decimal commas, CRLF, total": (
            f"start,end,bytes\n{rows}Total,,1\n".translate({44: ";", 46: ",", 10: "\r\n"}),
            {},
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.csv")
        path.write_text(rows)
        loadtxt = best_time(lambda: np.loadtxt(path, delimiter=","), 3)
        for name, (text, options) in forms.items():
            path.write_text(text)
            seconds = best_time(lambda options=options: read_trace(path, **options), 3)
            print(f"1,000,000 CSV rows, {name}: {seconds:.2f} s, {seconds / loadtxt:.1f} x loadtxt")
        for name, megabytes in (("rows", 250), ("bytes", 2000)):
            path.write_bytes(gzip.compress(b"0,1,4096\n" * 111_111) * megabytes)
            print(f"refusing a gzipped file with too many {name}: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", REFUSE, path], check=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (check, stress, observe, mpi, traces)}
    for name in sys.argv[1:] or parts:
        parts[name]()
