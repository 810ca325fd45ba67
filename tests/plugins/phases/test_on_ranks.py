import pytest

from pytest_hpcinvariants.phases import MLPERF_CHECKPOINTING


def test_a_phase_spans_all_ranks(make_project, bare_mpiexec):
    source = """
        import time
        import pytest
        from pytest_hpcinvariants.phases import Structure

        def rule(max_gap):
            return pytest.mark.phases(Structure([{"write": 1}, {"read": 1}], max_gap=max_gap))

        pytestmark = [pytest.mark.mpi(n=2, timeout=60), rule("1 h")]

        def test_good(phases, comm):
            with phases.invocation(write=1): pass
            comm.Barrier()
            with phases.invocation(read=1): pass

        def overtake(phases, comm):
            with phases.invocation(write=1):
                if comm.rank == 1: comm.Barrier(); time.sleep(0.001)
            with phases.invocation(read=1):
                if comm.rank == 0: comm.Barrier()

        def test_overlap(phases, comm): overtake(phases, comm)

        @pytest.mark.xfail(strict=True)
        def test_expected(phases, comm): overtake(phases, comm)

        @pytest.mark.hpc_ignore("phase-overlap")
        def test_ignored(phases, comm): overtake(phases, comm)

        @rule("1 ms")
        def test_gap(phases, comm):
            with phases.invocation(write=1): pass
            comm.Barrier()
            time.sleep(0.002)
            with phases.invocation(read=1): pass

        def test_one_rank_does_not_read(phases, comm):
            with phases.invocation(write=1): pass
            comm.Barrier()
            if comm.rank == 0:
                with phases.invocation(read=1): pass

        def test_nothing(): pass
    """
    # Under mpiexec this runs on both ranks too, but as two runs that need not keep in step.
    unmarked = """
        from test_it import overtake, rule

        @rule("1 h")
        def test_serial(phases, comm): overtake(phases, comm)
    """
    project = make_project({"test_it.py": source, "test_unmarked.py": unmarked})
    session = project.run("--color=no", **bare_mpiexec(2))
    assert session["test_serial"].outcome == "passed"
    assert "4 failed, 3 passed, 1 xfailed" in session.output
    pytest.LineMatcher(session.output.splitlines()).fnmatch_lines(
        [
            "*[[]phase-overlap] invocation 2 started * before invocation 1 ended*",
            "*Rank 1 was the last to end the one, and rank 0 the first to start the next.",
            "*[[]phase-gap] invocation 2 started * over the limit of 1.00 ms",
            "*[[]phase-structure] the ranks made different invocations",
            "*rank 1: write=1",
            "*[[]nothing-checked] the test is marked phases, but timed no invocation*",
            "invocations checked: 16",
        ]
    )


@pytest.mark.mpi(n=2, timeout=60)
@pytest.mark.phases(MLPERF_CHECKPOINTING)
def test_ranks_flush_their_files_between_the_phases(phases, comm, disk):
    with phases.invocation(write=10):
        (disk / "checkpoint").write_bytes(bytes(1 << 16))
    phases.evict(disk)
    phases.assert_cold(disk)
    comm.Barrier()
    with phases.invocation(read=10):
        assert (disk / "checkpoint").read_bytes() == bytes(1 << 16)
