"""The sanitizer as a user meets it: through pytest, on unchanged tests."""

import textwrap
import xml.etree.ElementTree as ET

import pytest

HEADER = """
import threading
import numpy as np
import pytest
from mpi4py import MPI
from pytest_hpcinvariants import InvariantError

pytestmark = pytest.mark.mpi(n=2, timeout=30)

def change_in_flight(comm):
    out = np.zeros(4)
    request = comm.Isend(out, 1 - comm.rank)
    comm.Recv(np.empty(4))
    out[0] = 1
    request.Wait()
"""


@pytest.fixture
def verdicts(run, pytester):
    """Runs the tests, and gives the result and each test's failure text ("" for a pass)."""

    def verdicts(source, *arguments):
        result = run(HEADER + textwrap.dedent(source), "--junitxml=out.xml", *arguments)
        cases = ET.parse(pytester.path / "out.xml").iter("testcase")
        return result, {
            case.get("name"): "".join(
                f"{each.tag}: {each.text}" for each in case if each.tag != "properties"
            )
            for case in cases
        }

    return verdicts


def test_findings_fail_their_own_test_and_no_other(verdicts):
    result, tests = verdicts(
        """
        def test_in_flight(comm):
            change_in_flight(comm)

        @pytest.mark.mpi(sanitize=False)
        def test_opted_out(comm):
            assert type(vars(MPI.Comm)["Send"]).__name__ != "function"
            change_in_flight(comm)

        @pytest.mark.hpc_ignore("buffer-in-flight")
        def test_ignored(comm):
            change_in_flight(comm)

        @pytest.mark.hpc_ignore("deadlock")
        def test_buffering_allowed(comm):
            comm.send(1, 1 - comm.rank)
            comm.recv()

        def test_leak(comm):
            comm.Irecv(np.empty(1), tag=3)

        def test_the_leaked_receive_takes_no_later_message(comm):
            assert comm.sendrecv(5, 1 - comm.rank, 3) == 5

        def test_handle_leak(comm):
            comm.Dup()
            MPI.Win.Allocate(8, comm=comm).Free()

        def test_in_a_thread(comm):
            thread = threading.Thread(target=change_in_flight, args=[comm])
            thread.start()
            thread.join()

        def test_caught_deadlock(comm):
            if comm.rank == 0:
                with pytest.raises(InvariantError, match="deadlock"):
                    comm.Barrier()

        def test_collectives_are_still_in_step(comm):
            assert comm.allreduce(1) == 2

        @pytest.mark.xfail(strict=True, raises=InvariantError)
        def test_expected(comm):
            comm.irecv()

        def test_on_a_freed_communicator(comm):
            private = comm.Dup()
            if comm.rank == 0:
                private.isend("lost", 1, tag=4).Free()
            comm.Barrier()
            private.Free()

        def test_collective_of_one_rank(comm):
            if comm.rank == 0:
                comm.Ibarrier()

        def test_the_cause_comes_first(comm):
            assert comm.rank == 0
            comm.recv()
        """,
        "--hpc-sanitize",
    )
    assert "[buffer-in-flight]" in tests.pop("test_in_flight")
    assert "[buffer-in-flight]" in tests.pop("test_in_a_thread")
    assert tests.pop("test_leak").startswith("failure: [request-leak]")
    assert tests.pop("test_expected").startswith("skipped")
    assert 'private.isend("lost"' in tests.pop("test_on_a_freed_communicator")
    lonely = tests.pop("test_collective_of_one_rank")
    assert "[request-leak]" in lonely
    assert "unreceived" not in lonely
    stranded = tests.pop("test_the_cause_comes_first")
    assert "assert 1 == 0" in stranded
    assert "deadlock" not in stranded
    assert set(tests.values()) == {""}
    result.stdout.fnmatch_lines(["*[[]handle-leak]*2 MPI objects*", "MPI calls checked: *"])
    assert "pytest_hpcinvariants/" not in result.stdout.str().partition("warnings summary")[0]


def test_fixtures_that_outlive_a_test(verdicts, pytester):
    pytester.makeini("[pytest]\nhpc_sanitize = true\nfilterwarnings = error")
    result, tests = verdicts(
        """
        @pytest.fixture(scope="module")
        def earlier(comm):
            first, second, win = comm.Dup(), comm.Dup(), MPI.Win.Allocate(8, 8, comm=comm)
            request = comm.irecv(tag=9)
            yield first, second, win, request
            first.Free(), second.Free(), win.Free()

        @pytest.mark.mpi(sanitize=False)
        def test_made_unseen(earlier):
            pass

        def test_used_later(comm, earlier):
            first, second, win, request = earlier
            other = 1 - comm.rank
            comm.send("for the fixture", other, tag=9)
            assert request.wait() == "for the fixture"
            sends = [first.Isend(np.zeros(2), other), second.Isend(np.zeros(2, "i8"), other)]
            second.Recv(np.empty(2, "i8"))
            first.Recv(np.empty(2))
            MPI.Request.Waitall(sends)

        def test_an_earlier_window(earlier):
            win = earlier[2]
            win.Fence()
            win.Put(np.ones(1), 0)
            with pytest.raises(InvariantError, match="rma-conflict"):
                win.Fence()

        class Mailbox:
            def __init__(self, comm):
                self.comm, self.into = comm.Dup(), np.zeros(4)
                self.stop = self.comm.irecv(tag=1)

            def listen(self):
                self.request = self.comm.Irecv(self.into, tag=2)

        @pytest.fixture(scope="module")
        def mailbox(comm):
            box = Mailbox(comm)
            yield box
            box.comm.send(None, 1 - comm.rank, tag=1)
            box.stop.wait()
            box.comm.Free()

        def test_starts_a_request_that_the_fixture_keeps(mailbox):
            mailbox.listen()

        def test_completes_it(comm, mailbox):
            mailbox.comm.Send(np.ones(2), 1 - comm.rank, tag=2)
            mailbox.request.Wait()
            assert mailbox.into.tolist() == [1, 1, 0, 0]

        @pytest.fixture
        def requests():
            pending = []
            yield pending
            MPI.Request.Waitall(pending)

        def test_completed_in_teardown(comm, requests):
            requests += [comm.irecv(), comm.isend(1, 1 - comm.rank)]
        """
    )
    assert set(tests.values()) == {""}
    assert result.ret == 0


def test_a_deadlock_in_a_collective_spares_the_next_test_in_place(make_project, bare_mpiexec):
    source = """
        def test_alone(comm):
            if comm.rank == 1:
                comm.Barrier()

        def test_against_a_receive(comm):
            comm.Barrier() if comm.rank == 1 else comm.recv()

        def test_healthy(comm):
            assert comm.allreduce(1) == 2
        """
    project = make_project({"test_it.py": HEADER + textwrap.dedent(source)})
    session = project.run("--hpc-sanitize", **bare_mpiexec(2))
    assert "[deadlock]" in session["test_alone"].text
    assert "[deadlock]" in session["test_against_a_receive"].text
    assert session["test_healthy"].outcome == "passed"


def test_a_failed_self_test_is_an_error(verdicts, pytester):
    pytester.makeconftest(
        """
        from pytest_hpcinvariants import interpose

        interpose.replace_attribute = lambda cls, name, replacement: vars(cls)[name]
        """
    )
    _, tests = verdicts(
        """
        def test_off_by_default(comm):
            change_in_flight(comm)

        @pytest.mark.mpi(sanitize=True)
        def test_on(comm):
            comm.Barrier()
        """
    )
    assert tests["test_off_by_default"] == ""
    assert tests["test_on"].startswith("error")
    assert "self-test failed (it saw 0 of 3 calls)" in tests["test_on"]


@pytest.mark.mpi(n=2, timeout=60, sanitize=False)
def test_every_method_is_put_back(comm):
    from mpi4py import MPI

    from pytest_hpcinvariants.sanitizer import end_of_test, listening

    classes = [each for each in vars(MPI).values() if isinstance(each, type)]
    before = [dict(vars(each)) for each in classes]
    session = listening.start()
    kept = comm.allreduce
    assert [dict(vars(each)) for each in classes] != before
    end_of_test.end(session)
    listening.stop()
    assert [dict(vars(each)) for each in classes] == before
    assert kept(1) == 2
    assert session.progress.calls_made == 0


@pytest.mark.mpi(n=2, timeout=60, sanitize=True)
def test_a_held_send_is_let_go_when_its_receiver_is_out_of_sight(comm, monkeypatch):
    from pytest_hpcinvariants.sanitizer.peers import waiting

    monkeypatch.setattr(waiting, "PATIENCE_SECONDS", 0.1)
    if comm.rank == 0:
        comm.send(1, 1)
    type(comm).Barrier.__wrapped__(comm)  # the original, as C would call it
    if comm.rank == 1:
        assert comm.recv() == 1


def test_no_blind_spot_is_silent(verdicts, pytester):
    pytester.makepyfile(
        solver="""
        def robust(step, *args):
            try:
                step(*args)
            except Exception:
                pass
        """
    )
    result, tests = verdicts(
        """
        import time
        from solver import robust

        def both_send_first(comm):
            comm.send(1, 1 - comm.rank)
            comm.recv()

        def test_with_a_busy_thread(comm):
            threading.Thread(target=time.sleep, args=[600], name="busy", daemon=True).start()
            both_send_first(comm)

        def test_after_a_thread_was_left_behind(comm):
            with pytest.raises(InvariantError, match="deadlock"):
                both_send_first(comm)

        def test_caught_by_the_test(comm):
            try:
                change_in_flight(comm)
            except Exception:
                pass

        def test_swallowed(comm):
            robust(change_in_flight, comm)
        """,
        "--hpc-sanitize",
    )
    assert "[buffer-in-flight]" in tests.pop("test_swallowed")
    assert set(tests.values()) == {""}
    result.stdout.fnmatch_lines(["*with_a_busy_thread: [[]deadlock] was not fully checked*(busy)*"])


def test_a_send_that_was_let_go_is_freed(make_project, bare_mpiexec):
    source = """
        def test_polled(comm):
            if comm.rank == 0:
                request = comm.Isend(bytearray(8), 1)
                while not request.Test():
                    pass
            comm.Barrier()
            if comm.rank == 1:
                comm.Recv(bytearray(8), 0)
        """
    project = make_project({"test_it.py": HEADER + textwrap.dedent(source)})
    session = project.run("--hpc-sanitize", **bare_mpiexec(2))
    assert session.outcomes == {"test_polled": "passed"}
    assert "has pending" not in session.output
