"""The timer that the benchmarks share."""

import time


def best_time(work, repeats=5, clock=time.process_time):
    """The least of several timings, which is the one least disturbed by other processes."""
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)
