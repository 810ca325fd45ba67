"""Buggy programs that give no finding. The manual lists each as a limit."""

import numpy as np
import pytest
from mpi4py import MPI

pytestmark = pytest.mark.mpi(n=2, timeout=60, sanitize=False)

UNSEEN_GET_STATUS = MPI.Request.Get_status


def test_a_change_that_is_undone_before_the_wait(comm):
    out = np.zeros(4)
    request = comm.Isend(out, 1 - comm.rank)
    out[0] = 1
    comm.Recv(np.empty(4))
    out[0] = 0
    request.Wait()


def test_an_early_read_of_a_message_that_has_arrived(comm):
    into = np.empty(4)
    request = comm.Irecv(into)
    comm.Ssend(np.ones(4), 1 - comm.rank)
    comm.Barrier()
    into.sum()
    request.Wait()


def test_a_write_to_a_large_buffer_that_the_message_then_covers(comm):
    into = np.empty(40_000)
    request = comm.Irecv(into)
    into[:] = 0
    comm.Barrier()
    comm.Send(np.ones(40_000), 1 - comm.rank)
    while not UNSEEN_GET_STATUS(request):
        pass
    request.Wait()


def test_a_write_to_the_result_of_a_collective(comm):
    total = np.ones(4)
    request = comm.Iallreduce(MPI.IN_PLACE, total)
    total[0] = 5
    request.Wait()


def test_a_struct_that_contradicts_its_array(comm):
    datatype = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.INT64_T, MPI.DOUBLE]).Commit()
    comm.Bcast([np.ones(3, "f8,i8"), datatype])
    datatype.Free()


def test_both_start_a_persistent_send_first(comm):
    request = comm.Send_init(np.ones(2), 1 - comm.rank)
    request.Start()
    request.Wait()
    comm.Recv(np.empty(2))
    request.Free()


def test_both_send_first_and_poll(comm):
    request = comm.isend(1, 1 - comm.rank)
    while not request.Test():
        pass
    comm.recv()


def test_a_local_store_against_a_put(comm):
    memory = np.zeros(1)
    win = MPI.Win.Create(memory, comm=comm)
    win.Fence()
    win.Put(np.ones(1), 1 - comm.rank)
    memory[0] = 2
    win.Fence()
    win.Free()


def test_puts_conflict_under_shared_locks(comm):
    win = MPI.Win.Allocate(8, comm=comm)
    win.Lock_all()
    win.Put(np.ones(1), 0)
    win.Unlock_all()
    win.Free()


def test_integers_put_into_a_window_of_floats(comm):
    win = MPI.Win.Create(np.zeros(1), comm=comm)
    win.Fence()
    win.Put(np.ones(1, "i8"), 1 - comm.rank)
    win.Fence()
    win.Free()


def test_neighbours_disagree_on_the_type(comm):
    ring, dtype = comm.Create_cart([2], periods=[True]), ["f8", "i8"][comm.rank]
    ring.Neighbor_allgather(np.ones(1, dtype), np.empty(2, dtype))
    ring.Free()
