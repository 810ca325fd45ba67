"""Heat diffusion on a plate, split by rows across MPI ranks, with checkpoints.

Nothing here knows that it is tested. The plate's rim is held at zero.
"""

import time

import numpy as np
from mpi4py import MPI

DIFFUSION = 0.2


def hot_spot(rows, columns):
    """The starting temperatures of the whole plate, off-centre so that mix-ups show."""
    y, x = np.mgrid[0 : 1 : rows * 1j, 0 : 1 : columns * 1j]
    return np.exp(-40 * ((y - 0.3) ** 2 + (x - 0.6) ** 2))


def diffuse(field, out):
    """One explicit step, from a field with a one-cell border into `out`, which has none."""
    centre = field[1:-1, 1:-1]
    around = field[:-2, 1:-1] + field[2:, 1:-1] + field[1:-1, :-2] + field[1:-1, 2:]
    out[...] = centre + DIFFUSION * (around - 4 * centre)


class Plate:
    """One rank's rows. The first and last rows of `field` are its neighbours' edges."""

    def __init__(self, comm, whole):
        self.comm = comm
        start, stop = (len(whole) * rank // comm.size for rank in (comm.rank, comm.rank + 1))
        self.rows = slice(start, stop)
        self.field = np.pad(whole[self.rows], 1)
        self.above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
        self.below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL

    @property
    def interior(self):
        return self.field[1:-1, 1:-1]

    def exchange_halos(self):
        requests = [
            self.comm.Irecv(self.field[0], source=self.above),
            self.comm.Irecv(self.field[-1], source=self.below),
            self.comm.Isend(self.field[1], dest=self.above),
            self.comm.Isend(self.field[-2], dest=self.below),
        ]
        MPI.Request.Waitall(requests)

    def run(self, steps):
        for _ in range(steps):
            self.exchange_halos()
            diffuse(self.field, out=self.interior)

    def gather(self):
        """The whole plate, on every rank."""
        return np.vstack(self.comm.allgather(self.interior))

    def save(self, folder, budget):
        """Write a checkpoint. All ranks together may use `budget` bytes a second."""
        np.save(folder / f"rank{self.comm.rank}.npy", self.interior)
        time.sleep(self.interior.nbytes / (budget / self.comm.size))

    def load(self, folder):
        self.interior[...] = np.load(folder / f"rank{self.comm.rank}.npy")
