import json
import subprocess
import sys

import pytest


def test_benchmarks_give_the_slowest_ranks_times_and_keep_collectives_in_step(make_project):
    pytest.importorskip("pytest_benchmark")
    source = """
        import time, pytest
        pytestmark = pytest.mark.mpi(n=2)

        def test_uneven(comm, benchmark): benchmark.pedantic(time.sleep, [comm.rank * 0.05])

        def test_collective(comm, benchmark): assert benchmark(comm.allreduce, 1) == 2

        def test_on_one_rank(comm, benchmark):
            if comm.rank: benchmark(sum, [1, 2])
    """
    options = ["-p", "benchmark", "--benchmark-json=times.json", "--benchmark-max-time=0.01"]
    session = make_project({"test_it.py": source}).run(*options)
    assert session.code == 0
    assert "benchmark: 3 tests" in session.output
    saved = json.loads((session.folder / "times.json").read_text())["benchmarks"]
    assert {each["name"]: each["stats"]["min"] for each in saved}["test_uneven"] >= 0.05


def test_a_flaky_test_is_run_again_on_fresh_ranks(make_project):
    pytest.importorskip("pytest_rerunfailures")
    source = """
        import os, pytest
        pytestmark = pytest.mark.mpi(n=1)

        def test_flaky():
            if not os.path.exists("once"):
                open("once", "w").close()
                os.abort()

        @pytest.mark.flaky(reruns=2, only_rerun=["OSError"])
        def test_not_this_error(): assert False

        def test_broken(): assert False
    """
    session = make_project({"test_it.py": source}).run("-p", "rerunfailures", "--reruns=1")
    assert "2 failed, 1 passed, 2 rerun" in session.output


def test_syrupy_keeps_the_ranks_snapshots(make_project):
    pytest.importorskip("syrupy")
    source = """
        import os, pytest

        @pytest.mark.mpi(n=2)
        def test_on_ranks(comm, snapshot):
            assert comm.allreduce(int(os.environ.get("SHARE", 1))) == snapshot

        def test_serial(snapshot): assert "serial" == snapshot
    """
    project = make_project({"test_it.py": source})
    assert project.run("-p", "syrupy", "--snapshot-update").code == 0
    assert project.run("-p", "syrupy").code == 0
    changed = project.run("-p", "syrupy", env={"SHARE": "2"})
    assert changed.outcomes == {"test_on_ranks": "failed", "test_serial": "passed"}


def test_coverage_run_measures_the_ranks(make_project):
    pytest.importorskip("coverage")
    solver = "def step(rank):\n    if rank:\n        return 1\n    return 0\n"
    source = (
        "import pytest, solver\n@pytest.mark.mpi(n=2)\ndef test_it(comm): solver.step(comm.rank)"
    )
    project = make_project({"solver.py": solver, "test_it.py": source})
    wrapper = ["bash", "-c", 'exec "$1" -m coverage run --branch --source=solver "${@:2}"', "sh"]
    assert project.run(under=wrapper).code == 0
    report = [sys.executable, "-m", "coverage", "report", "--fail-under=100"]
    assert subprocess.run(report, cwd=project.folder, check=False).returncode == 0
    assert [path.name for path in project.folder.glob(".coverage*")] == [".coverage"]


@pytest.mark.parametrize("how", ["pool", "in place"])
def test_an_ide_hears_each_result_once(make_project, bare_mpiexec, how):
    plugin = """
        def hear(what):
            with open("heard", "a") as file: print(what, file=file)
        def pytest_exception_interact(node, call): hear(f"{node.name} {bool(call.excinfo)}")
        def pytest_sessionfinish(): hear("the end")
    """
    source = """
        import pytest
        @pytest.mark.mpi(n=2)
        def test_it(no_such_fixture): pass
    """
    project = make_project({"test_it.py": source, "vscode_pytest.py": plugin})
    project.run("-p", "vscode_pytest", **(bare_mpiexec(2) if how == "in place" else {}))
    assert (project.folder / "heard").read_text() == "test_it True\nthe end\n"
