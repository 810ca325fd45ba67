"""The seam on MPI: what listeners see, in which order, and what is left when they stop."""

import functools
import sys
import types

import numpy as np
import pytest

pytestmark = pytest.mark.mpi(n=2, timeout=60, sanitize=False)


@pytest.fixture
def MPI(comm):
    from mpi4py import MPI

    return MPI


@pytest.fixture
def calls(comm):
    from pytest_hpcinvariants import calls

    return calls


def recording(seen):
    def record(call):
        seen.append(call)
        return call.proceed()

    return record


def test_an_event_has_the_arguments_with_their_defaults(comm, calls, MPI):
    seen, other = [], 1 - comm.rank
    kinds = [calls.SendCall, calls.ReceiveCall, calls.CollectiveCall]
    with calls.listen(dict.fromkeys(kinds, recording(seen)), calls.Layer.OBSERVE):
        request, line = comm.issend(dest=other, obj="hello"), sys._getframe().f_lineno
        assert comm.recv(tag=0) == "hello"
        request.wait()
        comm.Bcast(array := np.zeros(2), root=1)
    send, receive, bcast = seen
    assert (send.comm, send.buf, send.dest, send.tag) == (comm, "hello", other, 0)
    assert (send.path, send.line, send.compiled) == (__file__, line, None)
    method = send.method
    assert (method.family, method.form, method.is_pickled) == ("Ssend", "nonblocking", True)
    assert (receive.source, receive.tag, receive.status) == (MPI.ANY_SOURCE, 0, None)
    assert bcast.sendbuf is bcast.recvbuf is array
    assert (bcast.root, bcast.op) == (1, None)


def test_layers_see_a_call_in_order_and_may_change_or_take_it(comm, calls):
    order = []

    def observe(call):
        order.append(("observe", call.sendbuf))
        return call.proceed()

    def check(call):
        return call.proceed(sendbuf=10)

    def replace(call):
        order.append(("replace", call.sendbuf))
        return "taken"

    with (
        calls.listen({calls.CollectiveCall: check}, calls.Layer.CHECK),
        calls.listen({calls.CollectiveCall: observe}, calls.Layer.OBSERVE),
    ):
        with calls.listen({calls.CollectiveCall: replace}, calls.Layer.REPLACE):
            assert comm.allreduce(1) == "taken"
        assert comm.allreduce(2) == 20
    assert order == [("observe", 1), ("replace", 10), ("observe", 2)]


def test_only_what_is_listened_to_is_replaced_and_it_is_put_back(comm, calls, MPI):
    before, seen = dict(vars(MPI.Comm)), []
    with calls.listen({calls.method(MPI.Intracomm, "Barrier"): seen.append}, calls.Layer.REPLACE):
        assert [name for name in before if vars(MPI.Comm)[name] is not before[name]] == ["Barrier"]
        kept = comm.Barrier
    assert dict(vars(MPI.Comm)) == before
    kept()
    assert not seen


def test_our_own_calls_and_unobserved_ones_are_no_events(comm, calls):
    from pytest_hpcinvariants.mpi import check_comm

    seen = []
    with calls.listen({calls.CollectiveCall: recording(seen)}, calls.Layer.OBSERVE):
        check_comm(comm)
        with calls.unobserved():
            comm.Barrier()
        comm.barrier()
    assert [call.method.name for call in seen] == ["barrier"]


def test_methods_that_were_saved_earlier_give_events(comm, calls, MPI):
    seen, module = [], types.ModuleType("solver")
    handlers = dict.fromkeys([calls.CollectiveCall, calls.CompletionCall], recording(seen))
    for _ in range(2):
        bcast, waitall = functools.partial(comm.bcast, root=1), MPI.Request.Waitall
        module.barrier = MPI.Comm.Barrier
        with calls.listen(handlers, calls.Layer.OBSERVE):
            assert bcast(comm.rank) == 1
            waitall([])
            module.barrier(comm)
    assert [call.method.name for call in seen] == ["bcast", "Waitall", "Barrier"] * 2


def test_arguments_that_do_not_fit_get_mpi4pys_error(comm, calls):
    seen = []
    with calls.listen({calls.SendCall: seen.append}, calls.Layer.REPLACE):
        for args, kwargs in [((1,), {}), ((1, 0, 0, 0), {}), ((1, 0), {"dest": 0})]:
            with pytest.raises(TypeError):
                comm.send(*args, **kwargs)
    assert not seen


def test_a_call_from_compiled_code_is_delivered(comm, calls, MPI):
    seen, bcast = [], calls.method(MPI.Comm, "Bcast")
    with calls.listen({calls.CollectiveCall: recording(seen)}, calls.Layer.OBSERVE):
        made = calls.deliver(bcast, comm, "buf", compiled=("lib.so", 16), real=lambda *args: args)
    assert made == (comm, "buf", 0)
    assert (seen[0].compiled, seen[0].path) == (("lib.so", 16), __file__)


@pytest.mark.parametrize("verb", ["Wait", "wait", "Test", "test", "Get_status", "get_status"])
def test_a_completion_says_which_requests_are_complete(comm, calls, MPI, verb):
    done = []

    def note(call):
        result = call.proceed()
        done.append((call.which, list(call.completed(result))))
        return result

    with calls.listen({calls.CompletionCall: note}, calls.Layer.OBSERVE):
        getattr(comm.isend(0, MPI.PROC_NULL), verb)()
        for which in ("any", "some", "all") if "_" not in verb else ():
            request = MPI.COMM_SELF.irecv()
            MPI.COMM_SELF.send(0, 0)
            getattr(MPI.Request, verb + which)([MPI.Request(), request])
    expected = [("", [0]), ("any", [1]), ("some", [1]), ("all", [0, 1])]
    assert done == (expected[:1] if "_" in verb else expected)


def test_the_size_of_a_buffer_argument(calls, MPI):
    array = np.zeros(6)
    column = MPI.DOUBLE.Create_vector(2, 1, 3)
    assert calls.nbytes(array) == calls.nbytes([array, "d"]) == 48
    assert calls.nbytes([array, 2]) == calls.nbytes([array, 1, column]) == 16
    assert calls.nbytes([array, (None, 2), MPI.DOUBLE]) == 32
    assert calls.nbytes([array, 3, MPI.DOUBLE], blocks=2) == 48
    assert calls.nbytes([array, [1, 2]], 2, is_vector=True) == 24
    assert calls.nbytes([array, [1, 1], [0, 8], [MPI.INT, column]], 2, is_vector=True) == 20
    assert calls.nbytes(MPI.IN_PLACE) == 0
    assert calls.nbytes(object()) is None
    column.Free()
