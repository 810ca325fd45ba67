"""The solver in heat.py on real ranks, with the markers together. Start by copying from here."""

import numpy as np
import pytest
from heat import Plate, diffuse, hot_spot

from pytest_hpcinvariants.phases import Structure

# The tests here run on 1, 2 and 4 ranks, with each MPI call checked for misuse.
pytestmark = pytest.mark.mpi(n=[1, 2, 4], sanitize=True, timeout="1 min")

BUDGET = 2**20  # bytes a second that checkpoints may take from the file system
SAVE_THEN_RESTART = Structure([{"write": 1}, {"read": 1}], max_gap="30 s")


@pytest.fixture
def start():
    return hot_spot(rows=48, columns=32)


@pytest.fixture
def plate(comm, start):
    return Plate(comm, start)


@pytest.mark.buffers(unchanged=["start"])
def test_any_number_of_ranks_gives_the_serial_answer(plate, start):
    serial = np.pad(start, 1)
    for _ in range(20):
        diffuse(serial, out=serial[1:-1, 1:-1])
    plate.run(steps=20)
    np.testing.assert_array_equal(plate.gather(), serial[1:-1, 1:-1])


def test_the_answer_is_the_one_we_stored(plate, buffers):
    plate.run(steps=20)
    buffers.assert_stored(plate.interior, "after_20_steps", part=plate.rows, rtol=1e-12)


def test_every_rank_gathers_the_same_plate(plate, buffers):
    plate.run(steps=20)
    buffers.assert_same_on_all_ranks(plate.gather())


def test_the_exchange_touches_only_the_halo_rows(plate, buffers):
    before = buffers.snapshot(plate.field)
    plate.exchange_halos()
    before.assert_unchanged(ignore=np.s_[[0, -1], :])


@pytest.mark.mpi(n=1, sanitize=False)  # A closer marker overrides: this test sends nothing.
def test_a_step_fills_its_output_and_no_more(plate, buffers):
    out = buffers.guarded(plate.interior.shape, "f8")
    diffuse(plate.field, out)
    buffers.assert_written(out)


@pytest.mark.phases(SAVE_THEN_RESTART)
@pytest.mark.bandwidth(limit=BUDGET, across_ranks=True)
def test_a_restart_continues_exactly(comm, plate, start, mpi_tmp_path, phases, bandwidth):
    plate.run(steps=10)
    with phases.invocation(write=1), bandwidth.transfer(plate.interior.nbytes):
        plate.save(mpi_tmp_path, BUDGET)
    comm.Barrier()

    restarted = Plate(comm, np.zeros_like(start))
    with phases.invocation(read=1):
        restarted.load(mpi_tmp_path)

    plate.run(steps=10)
    restarted.run(steps=10)
    np.testing.assert_array_equal(restarted.gather(), plate.gather())
