"""Four bugs that leave the answer looking plausible, each caught beside its repair.

`pytest --runxfail` shows the failures in full.
"""

import ctypes

import numpy as np
import pytest

from pytest_hpcinvariants.buffers import Layout, rules


def bug(value, reason):
    return pytest.param(value, marks=pytest.mark.xfail(strict=True, reason=reason))


@pytest.fixture
def grid():
    return np.arange(36.0).reshape(6, 6)


def residual_in_place(grid):
    interior = grid[1:-1, 1:-1]
    interior -= interior.mean()
    return np.abs(interior).max()


def residual(grid):
    interior = grid[1:-1, 1:-1]
    return np.abs(interior - interior.mean()).max()


@pytest.mark.buffers(unchanged=["grid"])
@pytest.mark.parametrize("measure", [bug(residual_in_place, "a slice is a view"), residual])
def test_measuring_leaves_the_grid_alone(grid, measure):
    assert measure(grid) == 10.5


@pytest.mark.parametrize("extra", [bug(1, "no room for the terminator"), 0])
def test_c_code_stays_inside_its_buffer(buffers, extra):
    name = buffers.guarded(8, "u1")
    ctypes.CDLL(None).strcpy(ctypes.c_void_p(name.ctypes.data), b"x" * (7 + extra))


def double_in_tiles(source, target, tiles):
    for tile in range(tiles):
        rows = np.s_[4 * tile : 4 * (tile + 1)]
        target[rows] = 2 * source[rows]


@pytest.mark.parametrize("tiles", [bug(6 // 4, "the last, partial tile is dropped"), 2])
def test_every_row_is_computed(buffers, grid, tiles):
    out = buffers.guarded(grid.shape)
    double_in_tiles(grid, out, tiles)
    buffers.assert_written(out)


SHUTDOWN = Layout(name="SHUTDOWN", size=1, write_id=True, pad_to=8, rules=[rules.one_of(1.0)])


@pytest.mark.mpi(n=2)
@pytest.mark.parametrize("count", [bug(9, "one item too many reaches the flag"), 8])
def test_nobody_raises_the_flag(buffers, comm, count):
    """Each window holds eight weights, and after them the shutdown flag."""
    from mpi4py import MPI

    window = MPI.Win.Allocate(16 * 8, disp_unit=8, comm=comm)
    flag = np.frombuffer(window.tomemory())[8:]
    flag[:] = SHUTDOWN.allocate()
    weights = np.ones(count)
    with buffers.watch(flag, SHUTDOWN):
        window.Fence()
        if comm.rank == 0:
            window.Put(weights, target_rank=1)
        window.Fence()
    window.Free()
