"""A parallel search, in which the first worker to find a hit ends the job for all.

`time.sleep` stands for computation.
"""

import time

from mpi4py import MPI

BLOCK, REPORT = 1, 2


def first_hit(comm, blocks, is_hit, repaired):
    """On rank 0: the first number in `blocks` for which `is_hit` is true."""
    if comm.rank != 0:
        return _work(comm, is_hit)
    todo, status = list(enumerate(blocks)), MPI.Status()
    busy, hits = 0, {}
    for worker in range(1, comm.size):
        busy += _deal(comm, worker, todo)
    while busy:
        index, hit = comm.recv(source=MPI.ANY_SOURCE, tag=REPORT, status=status)
        if hit is not None:
            hits[index], todo = hit, []
        busy += _deal(comm, status.source, todo) - 1
    # The bug: the hit that was reported first need not be that of the earliest block.
    return hits[min(hits)] if repaired else next(iter(hits.values()))


def _deal(comm, worker, todo):
    task = todo.pop(0) if todo else None
    comm.send(task, dest=worker, tag=BLOCK)
    return task is not None


def _work(comm, is_hit):
    while (task := comm.recv(source=0, tag=BLOCK)) is not None:
        index, block = task
        time.sleep(0.01 * len(block))
        comm.send((index, next(filter(is_hit, block), None)), dest=0, tag=REPORT)
