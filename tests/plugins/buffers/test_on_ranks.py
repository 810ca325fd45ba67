import pickle

import numpy as np
import pytest

from pytest_hpcinvariants import InvariantError
from pytest_hpcinvariants.buffers import Layout, Snapshot, inspect_buffer

three = pytest.mark.mpi(n=3)


@pytest.mark.mpi(n=[1, 3])
def test_equal_arrays_agree_whatever_their_strides_and_padding(buffers, comm):
    a = np.array([[np.nan, -0.0], [1.0, 2.0]], order="CF"[comm.rank % 2])
    records = np.full(32, comm.rank, "u1").view(np.dtype("u1,f8", align=True))
    records["f0"] = records["f1"] = 1
    for same in (a, records, a[:0], 1.5, [1, 2], b"abc"):
        buffers.assert_same_on_all_ranks(same)


@three
def test_only_hashes_move_when_all_agree(buffers, comm):
    sizes = []

    class Spy:
        def allgather(self, message):
            sizes.append(len(pickle.dumps(message)))
            return comm.allgather(message)

    buffers.assert_same_on_all_ranks(np.arange(100_000.0), comm=Spy(), rtol=1e-9)
    [size] = sizes
    assert size < 300


@three
@pytest.mark.parametrize("odd", [0, 2])
def test_the_odd_rank_and_first_index_are_named_on_every_rank(buffers, comm, odd):
    field = np.zeros((300, 400))
    if comm.rank == odd:
        field[250, 7] = field[299, 0] = -0.0
    with pytest.raises(InvariantError) as caught:
        buffers.assert_same_on_all_ranks(field)
    [finding] = caught.value.findings
    assert (finding.rule, finding.ranks) == ("ranks-differ", (odd,))
    assert f"field (float64, shape (300, 400)) on rank {odd} differs bitwise" in finding.message
    assert "2 of 120,000 items, first at [250, 7]\n  [250, 7]  0.0  ->  -0.0" in finding.message


@three
def test_a_tolerance_allows_rounding_and_still_blames_the_outlier(buffers, comm, failure):
    rounded = 1 + comm.rank * 1e-14
    buffers.assert_same_on_all_ranks(rounded, rtol=1e-12)
    check = buffers.assert_same_on_all_ranks
    assert "on ranks 1-2 differs" in failure("ranks-differ", check, rounded)
    message = failure("ranks-differ", check, rounded + (comm.rank == 0), atol=1e-12)
    assert "on rank 0 differs by more than atol=1e-12 from ranks 1-2" in message


@three
def test_other_shapes_and_refusals_reach_every_rank(buffers, comm, failure):
    check = buffers.assert_same_on_all_ranks
    message = failure("ranks-differ", check, np.zeros((2, 3) if comm.rank else (3, 2)))
    assert "rank 0: float64, shape (3, 2)" in message
    with pytest.raises(TypeError, match="on ranks 1-2: a NoneType is not a buffer"):
        check(None if comm.rank else np.zeros(1))


@three
def test_another_communicator(buffers, comm):
    half = comm.Split(comm.rank % 2)
    buffers.assert_same_on_all_ranks(comm.rank % 2, comm=half)
    half.Free()


@three
@pytest.mark.parametrize("pages", [False, True])
def test_guarded_arrays_work_as_buffers_and_windows(buffers, comm, pages):
    from mpi4py import MPI

    gathered, exposed = (buffers.guarded(comm.size, pages=pages) for _ in range(2))
    mine = np.array([float(comm.rank)])
    comm.Allgather(mine, gathered)
    window = MPI.Win.Create(exposed, disp_unit=8, comm=comm)
    window.Fence()
    for target in range(comm.size):
        window.Put(mine, target, target=comm.rank)
    window.Fence()
    window.Free()
    buffers.assert_written(exposed)
    assert gathered.tolist() == exposed.tolist() == [0, 1, 2]


@three
def test_window_memory_is_read_while_it_lives_and_never_after(comm, failure):
    from mpi4py import MPI

    window, allocated = MPI.Win.Allocate(64, comm=comm), MPI.Alloc_mem(64)
    views = [window, window.tomemory(), np.frombuffer(window.tomemory()), np.frombuffer(allocated)]
    views[2][:] = views[3][:] = 0
    snapshots = [Snapshot(view) for view in views]
    views[2][1] = views[3][1] = 2.0
    assert [len(snapshot.diff()) for snapshot in snapshots] == [1] * 4
    window.Free()
    MPI.Free_mem(allocated)
    for view, snapshot in zip(views, snapshots, strict=True):
        assert "MPI has freed" in failure("nothing-checked", snapshot.assert_unchanged)
        with pytest.raises(ValueError, match="MPI has freed"):
            inspect_buffer(view, Layout("X", 8))


def test_findings_and_crashes_on_ranks_are_failed_tests(outcomes):
    found = outcomes("""
        import ctypes, numpy as np, pytest
        from pytest_hpcinvariants.buffers import Layout, rules

        FLAG = Layout(name="SHUTDOWN", size=1, write_id=True, pad_to=8, rules=[rules.one_of(1.0)])
        pytestmark = pytest.mark.mpi(n=2)

        def flag_window(comm):
            from mpi4py import MPI
            window = MPI.Win.Allocate(64, comm=comm)
            np.frombuffer(window.tomemory())[:] = FLAG.allocate()
            return window

        def test_plain_watch(buffers, comm):
            window = flag_window(comm)
            buffers.watch(np.frombuffer(window.tomemory())[:], FLAG)
            window.Free()

        def test_freed_in_the_block(buffers, comm):
            window = flag_window(comm)
            with buffers.watch(window.tomemory(), FLAG):
                window.Free()

        def test_stray_put(buffers, comm):
            window, one = flag_window(comm), np.ones(1)
            with buffers.watch(window.tomemory(), FLAG):
                window.Fence()
                if comm.rank == 0:
                    window.Put(one, 1)
                window.Fence()
            window.Free()
            comm.Barrier()

        def test_guard_page(buffers, comm):
            out = buffers.guarded(5, pages=True)
            if comm.rank == 1:
                ctypes.memset(out.ctypes.data, 0, 41)  # guilty
            comm.Barrier()

        def test_the_run_goes_on(comm): pass
    """)
    assert [outcome.kind for outcome in found.values()] == ["failure"] * 4 + ["passed"]
    assert "Use `with buffers.watch(memory, layout):`" in found["test_plain_watch"].text
    assert "MPI has freed" in found["test_freed_in_the_block"].text
    assert "[one-of] SHUTDOWN" in found["test_stray_put"].text
    assert "rank 1" in found["test_stray_put"].text
    assert "rank 0" not in found["test_stray_put"].text
    assert "SIGSEGV" in found["test_guard_page"].text
    assert "# guilty" in found["test_guard_page"].text


class TestFormat:
    @pytest.mark.mpi(n=[1, 3])
    @pytest.mark.parametrize(("case", "level"), [("a", 1)])
    def test_file_names(self, buffers, comm, failure, case, level):
        """Users have committed files under such names, so this expectation may never change."""
        stem = "hpc_snapshots/test_on_ranks/TestFormat-test_file_names-a-1.u.ccc7aeb5f783550a"
        own = failure("stored-mismatch", buffers.assert_stored, 1.0, "u")
        shared = failure("stored-mismatch", buffers.assert_stored, 1.0, "u", shared=True)
        assert own.endswith(f"{stem}.n{comm.size}-rank{comm.rank}.npy")
        assert shared.endswith(f"{stem}.npy")


def test_stored_files_by_rank_and_shared(make_project, bare_mpiexec):
    source = """
        import pytest
        on_ranks = pytest.mark.mpi(n=[2, 1])

        @on_ranks
        def test_own(buffers, comm):
            buffers.assert_stored([comm.size, comm.rank], "u")

        @on_ranks
        @pytest.mark.parametrize("case", ["x"])
        def test_shared(buffers, comm, case):
            buffers.assert_stored(1 + 1e-14 * comm.rank, "u", shared=True, rtol=1e-12)

        @on_ranks
        def test_depends_on_n(buffers, comm):
            buffers.assert_stored(comm.size, "u", shared=True)

        def test_serial(buffers):
            buffers.assert_stored(1.0, "u")
    """
    project = make_project({"test_it.py": source})
    updated = project.run("--hpc-update-snapshots").cases
    dispute = updated.pop("test_depends_on_n[n=1]").text
    assert "gave it different arrays" in dispute
    assert "2  ->  1" in dispute
    assert {case.outcome for case in updated.values()} == {"passed"}
    files = (path.name.split(".") for path in project.folder.glob("hpc_snapshots/*/*"))
    assert sorted((parts[0], *parts[3:-1]) for parts in files) == [
        ("test_own", "n1-rank0"),
        ("test_own", "n2-rank0"),
        ("test_own", "n2-rank1"),
        ("test_serial",),
        ("test_shared-x",),
    ]
    # Under mpiexec the unmarked test runs on both ranks, and must still find its one file.
    checked = project.run(**bare_mpiexec(2)).cases
    assert "has no stored file" in checked.pop("test_depends_on_n[n=2]").text
    assert {case.outcome for name, case in checked.items() if "n=1" not in name} == {"passed"}


@three
def test_containers_agree_whatever_their_order_and_differ_by_path(buffers, comm):
    hidden = np.ma.array([1.0, comm.rank], mask=[0, 1])
    state = {"u": [np.zeros(2), hidden], "dt": 1 if comm.rank else 1.0, "case": "a"}
    buffers.assert_same_on_all_ranks(dict(reversed(state.items())) if comm.rank else state)
    if comm.rank == 1:
        state["dt"], state["extra"] = 1 + 1e-9, None
    if comm.rank == 2:
        hidden[0], state["case"] = np.ma.masked, "b"
    with pytest.raises(InvariantError) as caught:
        buffers.assert_same_on_all_ranks(state, rtol=1e-6)
    [finding] = caught.value.findings
    assert finding.ranks == (1, 2)
    assert 'state["u"][1] (float64, shape (2,)) on rank 2 differs' in finding.message
    assert 'rank 0 -> rank 2: "a"  ->  "b"' in finding.message
    assert 'state["extra"] is missing on ranks 0,2' in finding.message
    assert '["dt"]' not in finding.message
