"""Times the ceiling check against a stable argsort, and the stress search on a correct model."""

import numpy as np
import simpy
from timing import best_time

from pytest_hpcinvariants.bandwidth import Ceiling, Recorder, SharedLink, Transfers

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
    return best_time(lambda: Ceiling(LIMIT).check(Transfers(*columns)).raise_for_errors())


def time_link(count):
    def run():
        env = simpy.Environment()
        link = SharedLink(env, LIMIT, "20 ms")
        for size in range(count):
            link.transfer(size + 1)
        env.run()

    return best_time(run) / count


def main():
    print("1,000,000 transfers   check    / argsort (target 10)   / 100,000 (target 16)")
    for shape in ("one at a time", "100 in flight", "all in flight"):
        large = trace(shape, 1_000_000)
        seconds, tenth = time_check(large), time_check(trace(shape, 100_000))
        argsort = best_time(lambda start=large[0]: np.argsort(start, kind="stable"))
        print(f"{shape:20}{seconds:6.2f} s{seconds / argsort:12.1f}{seconds / tenth:24.1f}")

    recorder = Recorder(Ceiling(LIMIT, "20 ms"))
    seconds = best_time(
        lambda: recorder.stress(lambda env: SharedLink(env, LIMIT, "20 ms").transfer)
    )
    print(f"stress on SharedLink: {seconds:.2f} s (target: about 1 s)")

    def record_many():
        for _ in range(20_000):
            with recorder.transfer(4096):
                pass

    print(f"recording: {best_time(record_many) / 20_000 * 1e6:.1f} us a transfer")
    for count in (1000, 100_000):
        print(f"SharedLink, {count:,} at once: {time_link(count) * 1e6:.1f} us a transfer")


if __name__ == "__main__":
    main()
