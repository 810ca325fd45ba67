"""Suites written for pytest-mpi, pytest-isolate-mpi and mpi-pytest."""

from pathlib import Path

SUITE = """
    import os, pytest
    from mpi4py import MPI
    size = MPI.COMM_WORLD.size

    @pytest.mark.mpi
    def test_bare(mpi_tmpdir, mpi_file_name):
        names = MPI.COMM_WORLD.allgather((mpi_tmpdir.join("a").strpath, mpi_file_name))
        assert len(names) == 2 and names[0] == names[1]
        assert mpi_tmpdir.isdir() and not os.path.exists(mpi_file_name)

    @pytest.mark.mpi(min_size=3)
    def test_min_size(): assert size == 3

    @pytest.mark.mpi_skip
    @pytest.mark.mpi_xfail
    def test_serial(mpi_tmpdir, mpi_file_name):
        assert size == 1 and os.path.dirname(mpi_file_name) == mpi_tmpdir

    @pytest.mark.mpi
    @pytest.mark.mpi_skip
    def test_skipped(): assert False

    @pytest.mark.mpi
    @pytest.mark.mpi_xfail
    def test_xfailed(): assert False

    @pytest.mark.mpi(ranks=[2, 3], timeout=2, unit="m")
    def test_ranks(mpi_ranks, request):
        from pytest_hpcinvariants.plugins.mpi.marker import spec_of
        assert size == mpi_ranks
        assert spec_of(request.node).timeout == 120

    @pytest.mark.mpi(ranks=1, threads=3)
    def test_threads(): assert os.environ["OMP_NUM_THREADS"] == "3"

    @pytest.mark.parallel
    def test_parallel(): assert size == 3

    @pytest.mark.parallel(2)
    def test_parallel_2(): assert size == 2

    @pytest.mark.parallel(nprocs=[2, 3])
    def test_nprocs(request): assert request.node.name == f"test_nprocs[nprocs={size}]"
"""


def test_old_suites_run_unchanged(make_project):
    ini = "[pytest]\nhpc_parallel_marker = true\naddopts = --with-mpi --strict-markers"
    session = make_project({"test_it.py": SUITE, "pytest.ini": ini}).run()
    outcomes = session.outcomes
    assert (outcomes.pop("test_skipped"), outcomes.pop("test_xfailed")) == ("skipped", "xfailed")
    assert set(outcomes.values()) == {"passed"}
    assert {"test_ranks[2]", "test_ranks[3]", "test_threads[1]"} < set(outcomes)
    assert len(outcomes) == 10


def test_parallel_is_left_to_others_by_default(make_project):
    project = make_project({"test_it.py": SUITE})
    session = project.run("-k", "test_parallel_2")
    assert "assert 1 == 2" in session["test_parallel_2"].text


def test_only_mpi(make_project):
    session = make_project({"test_it.py": SUITE}).run("--only-mpi", "-k", "test_serial")
    assert session.outcomes == {"test_serial": "skipped"}


def test_the_manuals_recipe_for_testflo(make_project):
    page = Path(__file__).parents[3] / "docs/migration.md"
    conftest = page.read_text().partition("## From testflo")[2].split("```")[1].removeprefix("py")
    source = """
        import unittest

        class OnRanks(unittest.TestCase):
            N_PROCS = 3
            @classmethod
            def setUpClass(cls): cls.total = cls.comm.allreduce(1)
            def test_on_ranks(self): self.assertEqual((self.total, self.comm.size), (3, 3))

        class Serial(unittest.TestCase):
            def test_serial(self): self.assertFalse(hasattr(self, "comm"))
    """
    session = make_project({"test_it.py": source, "conftest.py": conftest}).run()
    assert session.outcomes == {"test_on_ranks": "passed", "test_serial": "passed"}
