"""Whole suites, rank counts, and markers that belong to somebody else."""

import pytest

UNMARKED = """
    import unittest, pytest
    from mpi4py import MPI
    size = MPI.COMM_WORLD.size

    def test_function(): assert size == 3

    class Case(unittest.TestCase):
        def test_method(self): assert size == 3

    @pytest.mark.mpi(n=1)
    def test_marked(): assert size == 1

    def test_program(mpiexec): assert mpiexec(["true"], n=1).returncode == 0
"""
COUNTED = """
    import pytest

    def test_serial(): pass

    @pytest.mark.parallel([1, 2, 3])
    def test_counted(): pass
"""


def listed(session):
    return [line.partition("::")[2] for line in session.output.splitlines() if "::" in line]


def test_all_runs_unmarked_tests_on_ranks(make_project):
    session = make_project({"test_it.py": UNMARKED}).run("--hpc-all", "--hpc-ranks=3")
    assert list(session.outcomes.values()) == ["passed"] * 4


@pytest.mark.parametrize(
    ("option", "selected"),
    [
        ("--hpc-only-ranks=1,3", ["serial", "counted[nprocs=1]", "counted[nprocs=3]"]),
        ("--hpc-only-ranks=2", ["counted[nprocs=2]"]),
        ("-mparallel[3]", ["counted[nprocs=3]"]),
        ("-mparallel[match]", ["serial", "counted[nprocs=1]"]),
    ],
)
def test_selection_by_rank_count(make_project, option, selected):
    ini = "[pytest]\nhpc_parallel_marker = true\naddopts = --strict-markers"
    session = make_project({"test_it.py": COUNTED, "pytest.ini": ini}).run("--co", "-q", option)
    assert listed(session) == [f"test_{name}" for name in selected]


def test_a_parallel_marker_that_nothing_reads_gets_a_warning(make_project):
    source = "import pytest\n@pytest.mark.parallel(nprocs=2)\ndef test_it(): pass"
    project = make_project({"test_it.py": source, "pytest.ini": "[pytest]\nmarkers = parallel"})
    assert "Set `hpc_parallel_marker = true`" in project.run().output
    assert "hpc_parallel_marker" not in project.run("-o", "hpc_parallel_marker=false").output


def test_a_projects_own_label_can_be_left_alone(make_project):
    source = """
        import os, pytest
        @pytest.mark.mpi
        def test_it(): assert "PYTEST_HPC_POOL" not in os.environ
    """
    project = make_project({"test_it.py": source, "pytest.ini": "[pytest]\nmarkers = mpi: slow"})
    assert "hpc_bare_marker = false" in project.run()["test_it"].text
    assert project.run("-o", "hpc_bare_marker=false").outcomes == {"test_it": "passed"}
