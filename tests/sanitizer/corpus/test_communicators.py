"""Intercommunicators, topologies and groups."""

import operator

import numpy as np
import pytest
from mpi4py import MPI

pytestmark = pytest.mark.mpi(n=3, timeout=60, sanitize=True)
finds = pytest.mark.finds


@pytest.fixture
def bridge(comm):
    """Rank 0 on one side, and ranks 1 and 2 on the other."""
    local = comm.Split(comm.rank > 0)
    made = local.Create_intercomm(0, comm, int(comm.rank == 0))
    yield made
    made.Free()
    local.Free()


@finds("type-mismatch", "rank 0 receives another type than rank 2 sent")
def test_a_message_across(comm, bridge, bug):
    if comm.rank == 2:
        bridge.Send(np.ones(2), 0)
    elif comm.rank == 0:
        bridge.Recv(np.empty(2, "i8" if bug else "f8"), 1)


@finds("deadlock", "0 -> 1 -> 0")
def test_both_sides_send_first(comm, bridge, bug):
    if comm.rank < 2 and bug:
        bridge.send(1, 0)
        bridge.recv()
    elif comm.rank < 2:
        bridge.sendrecv(1, 0)


@finds("collective-mismatch", "the root of", "MPI.PROC_NULL")
@pytest.mark.parametrize(
    "wrong", [(0, 0, 0), (1, MPI.ROOT, MPI.PROC_NULL), (0, MPI.ROOT, MPI.ROOT)]
)
@pytest.mark.parametrize("method", ["Bcast", "gather"])
def test_the_root_convention(comm, bridge, bug, method, wrong):
    roots = wrong if bug else (0, MPI.ROOT, MPI.PROC_NULL)
    getattr(bridge, method)(np.ones(2), roots[comm.rank])


@finds("collective-mismatch", "the count in Allgather")
def test_each_side_gets_the_others_data(comm, bridge, bug):
    out, into = np.ones(1 if comm.rank else 3), np.empty(3 - bug if comm.rank else 2)
    bridge.Allgather(out, into)


@finds("collective-mismatch", "which collective")
def test_one_side_makes_another_call(comm, bridge, bug):
    copy = bridge.Dup()
    try:
        copy.allreduce(1) if bug and comm.rank == 0 else copy.Barrier()
    finally:
        copy.Free()


@finds("collective-mismatch", "the high of Merge")
def test_merge(comm, bridge, bug):
    bridge.Merge(comm.rank > bug).Free()


@finds("deadlock", "with tag")
def test_leaders_with_different_tags(comm, bug):
    local = comm.Split(comm.rank > 0)
    local.Create_intercomm(0, comm, int(comm.rank == 0), tag=comm.rank * bug).Free()
    local.Free()


@finds("deadlock", "with this group")
def test_a_member_does_not_join(comm, bug):
    group = comm.group.Incl([0, 1])
    if comm.rank < 2 - bug:
        comm.Create_group(group).Free()
    group.Free()


@finds("collective-mismatch", "the group of Create")
def test_groups_that_differ(comm, bug):
    group = comm.group.Incl([[0, 1], [1, 0] if bug else [0, 1], [2]][comm.rank])
    comm.Create(group).Free()
    group.Free()


@finds("collective-mismatch", "of Create_cart")
@pytest.mark.parametrize("wrong", [{"dims": [1, 3]}, {"periods": [True, False]}])
def test_grids_that_differ(comm, bug, wrong):
    usual = {"dims": np.array([3, 1]), "periods": [0, 0] if comm.rank else None}
    comm.Create_cart(**usual | (wrong if bug and comm.rank else {})).Free()


@finds("collective-mismatch", "whose neighbour")
def test_an_edge_with_one_end(comm, bug):
    left, right = (comm.rank - 1) % 3, (comm.rank + 1) % 3
    comm.Create_dist_graph_adjacent([right if bug else left], [right]).Free()


@finds("collective-mismatch", "in Neighbor_all")
@pytest.mark.parametrize("wrong", ["type", "count"])
@pytest.mark.parametrize("periodic", [True, False])
def test_neighbours_disagree(comm, bug, wrong, periodic):
    line, wrong = comm.Create_cart([3], [periodic]), bug and comm.rank == 1 and wrong
    count, dtype = 1 + (wrong == "count"), "i8" if wrong == "type" else "f8"
    line.Neighbor_allgather(np.ones(count, dtype), np.empty(2 * count, dtype))
    line.Free()


@finds("collective-mismatch", "the type in Alltoallw")
def test_types_for_each_rank(comm, bug):
    places, types = ([1] * 3, [0, 8, 16]), [MPI.DOUBLE, MPI.INT64_T, MPI.DOUBLE]
    wanted = types if bug else [types[comm.rank]] * 3
    comm.Alltoallw([bytes(24), places, types], [bytearray(24), places, wanted])


@finds("collective-mismatch", "op=MPI.SUM", "op=MPI.MAX")
def test_a_function_beside_an_operator(comm, bug):
    comm.allreduce(1, [MPI.SUM, max if bug else operator.add, lambda a, b: a + b][comm.rank])


def test_bytes_beside_numbers_in_a_collective(comm):
    data = np.full(2, float(comm.rank))
    comm.Ibcast([data, MPI.BYTE] if comm.rank else data).Wait()
    comm.Bcast([data, MPI.BYTE] if comm.rank else data)
    assert not data.any()


@finds("invalid-argument")
@pytest.mark.parametrize("method", ["Split", "Create_cart"])
def test_a_negative_argument(comm, bug, method):
    value = -3 if bug else 3
    getattr(comm, method)(value if method == "Split" else [value]).Free()


@finds("invalid-argument", "each rank only once")
def test_a_rank_twice_in_a_group(comm, bug):
    comm.group.Incl([0, 0] if bug else [1, 0]).Free()


@finds("collective-mismatch", "sendbuf=MPI.IN_PLACE")
def test_only_one_rank_works_in_place(comm, bug):
    comm.Allreduce(np.ones(1) if bug and comm.rank else MPI.IN_PLACE, np.ones(1))


@finds("collective-mismatch", "your own first", "your own second")
def test_operators_of_ones_own(comm, bug):
    def first(ours, theirs, datatype):
        pass

    def second(ours, theirs, datatype):
        theirs[:] = ours

    op = MPI.Op.Create(second if bug and comm.rank else first)
    comm.Allreduce(MPI.IN_PLACE, np.ones(1), op)
    op.Free()
