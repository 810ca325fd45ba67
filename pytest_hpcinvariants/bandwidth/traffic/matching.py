"""Finds when each observed transfer really ended, from the logs of all ranks.

A send may return as soon as MPI has copied its data, and so may the root of a `Bcast`. Timed by
itself, either would look faster than any link. So a message ends when it has been received, and a
collective when the last of its ranks has left it.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping

from pytest_hpcinvariants.bandwidth.clocks import Shift
from pytest_hpcinvariants.bandwidth.traffic.log import LogEntry, TrafficLog
from pytest_hpcinvariants.bandwidth.transfers import Transfers


def timed_transfers(
    logs: Mapping[int, TrafficLog], shifts: Mapping[int, Shift]
) -> dict[int, tuple[Transfers, int]]:
    """By rank, its transfers on the common clock, and the number whose end nobody saw.

    Those without bytes are left out, since the wait in a barrier says nothing about a link.
    """
    arrivals = _arrival_times(logs, shifts)
    resolution = 2 * max(shift.error for shift in shifts.values())
    last_to_leave: dict[tuple[int, int], float] = {}
    for rank, log in logs.items():
        for key, entry in _in_order(log):
            if entry.kind == "collective" and entry.end is not None:
                left = entry.end + shifts[rank].by
                last_to_leave[key] = max(left, last_to_leave.get(key, left))

    def end_of(rank: int, key: tuple[int, int], entry: LogEntry) -> float | None:
        if entry.kind == "message":
            times = arrivals[rank, entry.peer, entry.tag, entry.nbytes]
            # Such an arrival is of a message that was not observed, as one from a fixture.
            while times and times[0] < entry.start + shifts[rank].by - resolution:
                times.popleft()
            return times.popleft() if times else None
        if entry.end is None:
            return None
        return last_to_leave[key] if entry.kind == "collective" else entry.end + shifts[rank].by

    timed = {}
    for rank, log in logs.items():
        ends = [(each, end_of(rank, key, each)) for key, each in _in_order(log) if each.nbytes]
        seen = [(each, each.start + shifts[rank].by, end) for each, end in ends if end is not None]
        transfers = Transfers(
            [start for _, start, _ in seen],
            [max(start, end) for _, start, end in seen],
            [each.nbytes for each, _, _ in seen],
            labels=[each.site for each, _, _ in seen],
            resolution=resolution,
        )
        timed[rank] = transfers, len(ends) - len(seen)
    return timed


def _arrival_times(
    logs: Mapping[int, TrafficLog], shifts: Mapping[int, Shift]
) -> dict[tuple[int, int, int, int], collections.deque[float]]:
    """By sender, receiver, tag and size.

    Messages that agree in all four are alike to a link, so the first sent is taken to be the first
    received. That needs no name for a communicator on which the ranks agree. If more came than were
    seen to go, the last are kept, which makes no message look faster than it was.
    """
    sent = collections.Counter(
        (rank, each.peer, each.tag, each.nbytes)
        for rank, log in logs.items()
        for each in log.entries
        if each.kind == "message"
    )
    times = {key: collections.deque[float](maxlen=count) for key, count in sent.items()}
    for rank, log in logs.items():
        for sender, tag, nbytes, time in log.arrivals:
            if (sender, rank, tag, nbytes) in times:
                times[sender, rank, tag, nbytes].append(time + shifts[rank].by)
    return times


def _in_order(log: TrafficLog) -> Iterator[tuple[tuple[int, int], LogEntry]]:
    """Each entry, with a key that all ranks of a collective give it alike."""
    counts = collections.Counter[int]()
    for entry in sorted(log.entries, key=lambda each: each.start):
        counts[entry.peer] += entry.kind == "collective"
        yield (entry.peer, counts[entry.peer]), entry
