import numpy as np
import pytest

from pytest_hpcinvariants.mpi import check_comm


def faulty(comm, method, corrupt, ranks):
    """A real communicator on which `method` delivers a corrupted answer to some ranks."""
    from mpi4py import MPI

    def call(self, *args, **keywords):
        getattr(MPI.Intracomm, method)(self, *args, **keywords)
        if self.rank in ranks:
            corrupt(keywords.get("recvbuf", args[-1]), keywords)

    return type("Faulty", (MPI.Intracomm,), {method: call})(comm)


def flip_last(answer, keywords):
    answer[-1] += 1


@pytest.mark.mpi(n=[1, 3])
def test_healthy_communicators_have_no_findings(comm):
    half = comm.Split(comm.rank % 2)
    assert check_comm(comm).findings == check_comm(half).findings == []
    half.Free()


@pytest.mark.mpi(n=3)
def test_a_flag_that_nobody_raised_is_reported_alike_on_every_rank(comm):
    from mpi4py import MPI

    def raise_flag(answer, keywords):
        if keywords["op"] == MPI.LOR:
            answer[0] = 1

    report = check_comm(faulty(comm, "Allreduce", raise_flag, ranks={0, 2}))
    [finding] = report.findings
    assert (report.ok, finding.rule, finding.ranks) == (False, "comm-sanity", (0, 2))
    assert finding.message == (
        "on MPI_COMM_WORLD (3 ranks), a logical OR of zeros was wrong on ranks 0,2\n"
        "  ranks 0,2: got 1, expected 0"
    )
    assert "test_sanity.py:" in finding.location


@pytest.mark.mpi(n=3)
@pytest.mark.parametrize(
    ("method", "question", "count"),
    [("Allreduce", "sum", 2), ("Bcast", "broadcast", 2), ("Sendrecv", "ring", 1)],
)
def test_each_kind_of_wrong_answer_is_found(comm, method, question, count):
    report = check_comm(faulty(comm, method, flip_last, ranks={1}))
    assert [f.ranks for f in report.findings if question in f.message] == [(1,)] * count
    assert "at index 32767 (1 wrong in all)" in str(report)


@pytest.mark.mpi(n=3)
def test_the_callers_messages_in_flight_are_left_alone(comm):
    got = np.zeros(1)
    request = comm.Irecv(got)
    assert check_comm(comm).ok
    comm.Send(np.array([7.0]), (comm.rank + 1) % comm.size)
    request.Wait()
    assert got[0] == 7.0


@pytest.mark.mpi(n=3)
def test_what_is_no_intracommunicator_is_refused(comm):
    from mpi4py import MPI

    half = comm.Split(comm.rank % 2)
    between = half.Create_intercomm(0, comm, 1 - comm.rank % 2)
    for wrong in (between, None):
        with pytest.raises(TypeError, match="needs an intracommunicator"):
            check_comm(wrong)
    with pytest.raises(ValueError, match="COMM_NULL"):
        check_comm(MPI.COMM_NULL)
    between.Free()
    half.Free()
