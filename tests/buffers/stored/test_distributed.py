"""Global arrays on real ranks. Each test begins by storing what it then compares with."""

import tracemalloc

import numpy as np
import pytest

from pytest_hpcinvariants.buffers.stored import formats
from pytest_hpcinvariants.buffers.stored.assembly import Assembly
from pytest_hpcinvariants.buffers.stored.distributed import DistributedResult
from pytest_hpcinvariants.buffers.tolerances import Tolerance

pytestmark = pytest.mark.mpi(n=3)


@pytest.fixture
def path(mpi_tmp_path):
    return mpi_tmp_path / "u.npy"


@pytest.fixture
def spread(comm):
    def spread(mine, part, shape=None, name="u", **bounds):
        tolerance = Tolerance(**bounds)
        return DistributedResult(Assembly(comm, mine, part, shape, name, tolerance), tolerance)

    return spread


@pytest.fixture
def whole():
    return np.arange(60.0 * 90).reshape(60, 90)  # Three slabs.


@pytest.fixture
def rows(comm, spread, whole, path):
    """This rank's rows, with the whole already stored."""
    rows = np.s_[20 * comm.rank : 20 * comm.rank + 20, :]
    spread(whole[rows], rows).save(path)
    return rows


DECOMPOSITIONS = {
    "columns": lambda rank: np.s_[:, 30 * rank : 30 * rank + 30],
    "cyclic": lambda rank: np.s_[rank::3],
    "overshooting, and one empty": lambda rank: np.s_[40 * rank : 40 * rank + 40],
    "rank 0 empty": lambda rank: np.s_[max(0, 30 * rank - 30) : 30 * rank],
    "with halos": lambda rank: np.s_[max(0, 20 * rank - 2) : 20 * rank + 22],
    "tiles": lambda rank: [np.s_[:25], np.s_[25:, :40], np.s_[25:, 40:]][rank],
    "global ids": lambda rank: np.random.default_rng(0).permutation(60)[rank::3],
    "replicated": lambda rank: ...,
}


def test_every_decomposition_writes_and_matches_the_same_file(comm, spread, whole, path, rows):
    for name, decompose in DECOMPOSITIONS.items():
        part, copy = decompose(comm.rank), path.with_name("copy.npy")
        assert not spread(whole[part], part).compare(path).problem, name
        spread(whole[part], part).save(copy)
        assert np.array_equal(np.load(copy), whole), name
        wrong = whole.copy()
        wrong[47, 61] = -1
        assert "[47, 61] (rank " in spread(wrong[part], part).compare(path).problem, name


@pytest.mark.parametrize(
    ("wrong", "ranks", "told"),
    [
        (np.s_[[19, 20, 39, 40], 1:-1], (0, 1, 2), "along the edges of parts, at most 1 item deep"),
        (np.s_[[0, 1, 20, 21], :], (0, 1), "along the edges of parts, at most 2 items deep"),
        (np.s_[20:40], (1,), "reach into the interior"),
        (np.s_[50, 3], (2,), "None lies near where two parts meet"),
        (np.s_[0], (0,), "None lies near where two parts meet"),
    ],
    ids=["halo", "periodic", "a rank", "one item", "boundary"],
)
def test_a_failure_says_who_owns_it_and_whether_it_is_at_the_edges(
    spread, whole, path, rows, wrong, ranks, told
):
    whole[wrong] += 0.5
    comparison = spread(whole[rows], rows).compare(path)
    assert comparison.ranks == ranks
    assert told in comparison.problem
    assert "atol=0.51" in comparison.problem
    assert not spread(whole[rows], rows, atol=0.51).compare(path).problem


def test_gaps_fail_with_or_without_a_file(comm, spread, whole, path, rows):
    short = np.s_[rows[0].start : rows[0].stop - (comm.rank == 1)]
    for file in (path, path.with_name("none.npy")):
        comparison = spread(whole[short], short).compare(file)
        assert comparison.is_malformed
        assert "no rank's part holds 90 of 5,400 items\n  [39, 0:90]" in comparison.problem
    short = np.s_[rows[0].start : min(rows[0].stop, 59)]
    assert "a gap at its end" in spread(whole[short], short).compare(path).problem
    assert spread(whole[short], short, shape=whole.shape).compare(path).is_malformed


def test_a_wild_index_is_a_gap_that_is_not_searched(comm, spread, path):
    problem = spread([1.0], [10**15 * comm.rank]).compare(path).problem
    assert "the parts hold only 3 of its 2,000,000,000,000,001 items" in problem


def test_masks_as_parts_say_where_the_whole_ends(comm, spread, path):
    problem = spread([1.0], np.arange(4) == comm.rank).compare(path).problem
    assert "no rank's part holds 1 of 4 items\n  [3]" in problem
    with pytest.raises(
        ValueError, match="on rank 0: part= has a mask of 3 for an axis of length 4"
    ):
        spread([1.0], np.arange(4 if comm.rank else 3) == comm.rank)


def test_overlaps_that_disagree_fail(comm, spread, whole, path, rows):
    part = DECOMPOSITIONS["with halos"](comm.rank)
    if comm.rank == 2:
        whole[38, 0] += 1e-9
    comparison = spread(whole[part], part).compare(path)
    assert (comparison.is_malformed, comparison.ranks) == (True, (1, 2))
    assert "[38, 0] (rank 1 and rank 2)  3420.0  and  3420.000000001" in comparison.problem
    assert not spread(whole[part], part, atol=1e-8).compare(path).problem
    twice = spread([1.0, 2.0], [comm.rank, comm.rank]).compare(path)
    assert "[0:3] (from rank 0 and rank 0)" in twice.problem


def test_a_mask_on_one_rank_is_stored_and_compared(comm, spread, whole, path, rows):
    masked = np.ma.masked_equal(whole, whole[59, 5])
    assert (
        "[59, 5] (rank 2)  5315.0  ->  masked" in spread(masked[rows], rows).compare(path).problem
    )
    spread(masked[rows], rows).save(path)
    assert np.argwhere(formats.load(path)[""].array.mask).tolist() == [[59, 5]]
    assert not spread(masked[rows], rows).compare(path).problem
    assert "1 of 5,400" in spread(whole[rows], rows).compare(path).problem


def test_one_ranks_mistake_is_raised_on_all_and_strands_none(comm, spread, whole, path, rows):
    def on_rank_1(odd, usual):
        return odd if comm.rank == 1 else usual

    mine = whole[rows]
    for arguments, reason in [
        ((on_rank_1(np.pad(mine, ((1, 1), (0, 0))), mine), rows), "on rank 1: part= selects"),
        ((on_rank_1({"u": mine}, mine), rows), "on rank 1: part= takes one array"),
        ((on_rank_1(mine.astype("f4"), mine), rows), "dtype, but rank 0 has float64 and rank 1"),
        ((mine, rows, None, on_rank_1("v", "u")), "rank 1 has 'v'"),
        ((mine, rows, (50, 90)), "on rank 2: part= selects"),
        ((mine[:0], np.s_[:0]), "every rank's part is empty"),
    ]:
        with pytest.raises((TypeError, ValueError), match=reason):
            spread(*arguments)
    with pytest.raises(FileNotFoundError):
        spread(mine, rows).save(path.parent / "no folder" / "u.npy")
    assert not spread(mine, rows).compare(path).problem


def test_no_rank_allocates_as_much_as_its_part(comm, spread, path):
    mine, columns = np.ones((1024, 256)), np.s_[:, 256 * comm.rank : 256 * comm.rank + 256]
    tracemalloc.start()
    try:
        spread(mine, columns).save(path)
        assert not spread(mine, columns).compare(path).problem
        mine += 1
        assert "786,432 of 786,432" in spread(mine, columns, rtol=0.1).compare(path).problem
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < mine.nbytes
