"""A budget for the solver's MPI traffic. One marker line catches changes that keep the answer.

Both regressions below still compute the right temperatures, and on a laptop neither is slow enough
to notice. Run with --runxfail to see the failures, and with -rP for the figures of the pass.
"""

import numpy as np
import pytest
from heat import Plate, diffuse, hot_spot

STEPS = 20


class GathersEverything(Plate):
    """Somebody "simplified" the halo exchange: each rank now sends all of its rows."""

    def exchange_halos(self):
        parts = self.comm.allgather(self.interior)
        if self.comm.rank > 0:
            self.field[0, 1:-1] = parts[self.above][-1]
        if self.comm.rank < self.comm.size - 1:
            self.field[-1, 1:-1] = parts[self.below][0]


class ReducesAtEachStep(Plate):
    """A diagnostic that was meant for the end of the run has moved inside the loop."""

    def run(self, steps):
        for _ in range(steps):
            super().run(1)
            self.heat = self.comm.allreduce(self.interior.sum())


def regression(solver):
    return pytest.param(solver, marks=pytest.mark.xfail(strict=True, reason="over the budget"))


@pytest.mark.mpi(n=4)
@pytest.mark.bandwidth(observe="mpi", max_bytes="20 KiB", max_transfers=2 * STEPS + 1)
@pytest.mark.parametrize(
    "solver", [Plate, *map(regression, [GathersEverything, ReducesAtEachStep])]
)
def test_the_solver_gives_the_serial_answer(comm, solver):
    start = hot_spot(rows=48, columns=32)
    serial = np.pad(start, 1)
    for _ in range(STEPS):
        diffuse(serial, out=serial[1:-1, 1:-1])

    plate = solver(comm, start)
    plate.run(STEPS)
    np.testing.assert_array_equal(plate.gather(), serial[1:-1, 1:-1])
