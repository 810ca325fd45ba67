"""Pytest's own features and the usual plugins, on tests that run on ranks."""

import re
import sys

import pytest

MIXED = """
    import logging, sys, warnings, numpy, pytest

    pytestmark = pytest.mark.mpi(n=2)

    class SolverWarning(UserWarning): pass

    def test_capture(comm, capsys, caplog):
        print("from", comm.rank)
        logging.warning("logged")
        assert capsys.readouterr().out == f"from {comm.rank}\\n"
        assert caplog.messages == ["logged"]

    def test_capfd(capfd):
        sys.stdout.write("raw")
        assert capfd.readouterr().out == "raw"

    def test_properties(comm, record_property):
        record_property("residual", numpy.float32(0.5))
        record_property("rank", numpy.int64(comm.rank))

    def test_warns(comm):
        warnings.warn("on all ranks", SolverWarning)

    def test_fails(comm):
        logging.error("diverged on %d", comm.rank)
        assert False

    def test_last(): pass
"""


@pytest.fixture
def project(make_project):
    return make_project({"test_it.py": MIXED})


def test_capture_properties_warnings_durations_and_last_failed(project):
    session = project.run("-q", "--durations=0", "--durations-min=0")
    assert [name for name, outcome in session.outcomes.items() if outcome != "passed"] == [
        "test_fails"
    ]
    assert session["test_properties"].properties == [
        ("residual", "0.5"),
        ("rank", "0"),
        ("rank", "1"),
    ]
    assert session.output.count("SolverWarning: on all ranks") == 1
    assert re.search(r"Captured log call, rank 1 -+\n.*diverged on 1", session.output)
    assert re.search(r"\d\.\d\ds call +test_it.py::test_last", session.output)
    assert "hpcinvariants: " not in session.output
    assert project.run("--lf").outcomes == {"test_fails": "failed"}


def test_selection_stopping_and_warnings_as_errors(project):
    session = project.run("-x", "-k", "warns or last", "-W", "error")
    assert session.outcomes == {"test_warns": "failed"}
    assert "SolverWarning: on all ranks" in session["test_warns"].text


def test_output_is_live_and_labelled(make_project):
    source = """
        import logging, os, time, pytest

        @pytest.mark.mpi(n=2, timeout=100)
        def test_it(comm):
            print(f"one\\ntwo of {comm.rank}")
            while not os.path.exists("seen"):
                time.sleep(0.01)
            logging.warning("live log")
    """
    project = make_project({"test_it.py": source})
    with project.start("-s", "-o", "log_cli=true") as process:
        awaited = {"[rank 0] two of 0\n", "[rank 1] two of 1\n"}
        for line in process.stdout:
            awaited.discard(line)
            if not awaited:
                break
        (project.folder / "seen").touch()
        rest = process.communicate(timeout=100)[0]
    assert process.returncode == 0
    assert re.search(r"\[rank 1\] WARNING .* live log", rest)


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_subtests(run):
    result = run(
        """
        import pytest, unittest
        from mpi4py import MPI
        pytestmark = pytest.mark.mpi(n=2)

        def test_it(comm, subtests):
            for i in range(3):
                with subtests.test(i=i):
                    assert i != 1

        class Case(unittest.TestCase):
            def test_case(self):
                with self.subTest("root"):
                    self.assertEqual(MPI.COMM_WORLD.rank, 0)
        """,
        "-v",
    )
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(
        [
            "*SUBPASSED(i=0)*",
            "SUBFAILED(i=1) test_it.py::test_it - ranks 0-1: assert 1 != 1",
            "SUBFAILED[[]root] test_it.py::Case::test_case - rank 1: *",
        ]
    )


def test_what_fixtures_do_to_the_session_reaches_it(make_project):
    source = """
        import io, sys, pytest
        pytestmark = pytest.mark.mpi(n=2)

        @pytest.fixture
        def answer(monkeypatch): monkeypatch.setattr(sys, "stdin", io.StringIO("yes"))

        def test_it(answer, record_testsuite_property, record_xml_attribute, request):
            assert input() == "yes"
            record_testsuite_property("solver", "cg")
            record_xml_attribute("mesh", "fine")
            request.session.shouldfail = "over budget"

        def test_never_reached(): pass
    """
    conftest = """
        def pytest_sessionfinish(session):
            assert session.config.pluginmanager.get_plugin("terminalreporter").stats["passed"]
    """
    project = make_project({"test_it.py": source, "conftest.py": conftest})
    session = project.run("-o", "junit_family=xunit1")
    assert (session.code, session.outcomes) == (1, {"test_it": "passed"})
    junit = (session.folder / "junit.xml").read_text()
    assert junit.count('name="solver" value="cg"') == junit.count('mesh="fine"') == 1


SOLVER = """
    def step(rank):
        if rank == 0:
            return "root"
        return "leaf"

    def never_called():
        return None
"""
COVERED = """
    import os, pytest, solver

    @pytest.mark.mpi(n=2)
    def test_it(comm): solver.step(comm.rank)
"""
THEN_A_CRASH = """
    @pytest.mark.xfail
    @pytest.mark.mpi(n=2)
    def test_crash(): os.abort()
"""


@pytest.mark.parametrize("how", ["pool", "xdist", "in place"])
def test_coverage_counts_lines_that_one_rank_reaches(make_project, bare_mpiexec, how):
    pytest.importorskip("pytest_cov")
    source = COVERED + THEN_A_CRASH * (how == "pool")
    project = make_project({"solver.py": SOLVER, "test_it.py": source})
    arguments = ["-p", "pytest_cov", "--cov=solver", "--cov-report=term-missing"]
    arguments += ["-p", "xdist", "-n1"] * (how == "xdist")
    session = project.run(*arguments, **(bare_mpiexec(2) if how == "in place" else {}))
    assert session.code == 0
    assert len(re.findall(r"solver.py +6 +1 +83% +7\n", session.output)) == 1
    assert [path.name for path in project.folder.glob(".coverage*")] == [".coverage"]


def test_xdist(project):
    pytest.importorskip("xdist")
    source = """
        import atexit, os, pytest
        @pytest.mark.mpi(n=1)
        def test_bad_exit(): atexit.register(os.abort)
    """
    session = project.write({"test_more.py": source}).run("-p", "xdist", "-n2")
    assert sorted(session.outcomes.values()) == ["error", "failed", *["passed"] * 6]
    assert "FAILED test_it.py::test_fails - ranks 0-1: assert False" in session.output
    assert "SolverWarning: on all ranks" in session.output
    assert "died of SIGABRT" in session.output


def test_pytest_timeout_and_randomly(make_project):
    pytest.importorskip("pytest_timeout")
    pytest.importorskip("pytest_randomly")
    source = """
        import random, pytest
        pytestmark = pytest.mark.mpi(n=2)

        @pytest.mark.timeout(1, method="thread")
        def test_stuck(comm): comm.recv()

        @pytest.mark.parametrize("i", range(5))
        def test_same_seed(comm, request, i):
            assert request.node.name == comm.bcast(request.node.name)
            assert len(set(comm.allgather(random.random()))) == 1
    """
    session = make_project({"test_it.py": source}).run("-p", "timeout", "-p", "randomly")
    assert sorted(session.outcomes.values()) == ["failed", *["passed"] * 5]
    assert "did not end within 1.00 s" in session["test_stuck"].text


def test_hypothesis_draws_and_shrinks_in_step(make_project):
    pytest.importorskip("hypothesis")
    source = """
        import pytest
        from hypothesis import assume, given, settings, strategies as st
        pytestmark = pytest.mark.mpi(n=2, timeout=100)

        @settings(max_examples=20)
        @given(st.lists(st.integers()), st.data())
        def test_same_examples(comm, values, data):
            drawn = values, data.draw(st.text("abc"))
            assert comm.allgather(drawn) == [drawn, drawn]
            assume(comm.rank == 0 or len(values) != 1)

        @given(st.integers(0, 10_000))
        def test_shrinks(comm, x):
            assert comm.allreduce(x) == 2 * x
            assert comm.rank == 0 or x < 137

        @given(st.integers())
        def test_skips_on_one(comm, x):
            if comm.rank: pytest.skip()

        @given(st.just(5))
        def test_strands(comm, x):
            assert comm.rank == 0
            comm.Barrier()
    """
    session = make_project({"test_it.py": source}).run("-p", "hypothesispytest")
    assert list(session.outcomes.values()) == ["passed", "failed", "failed", "failed"]
    assert "different paths on different ranks" in session["test_skips_on_one"].text
    assert re.search("^rank 1 failed.*137 < 137", session["test_shrinks"].text, re.DOTALL)
    assert "x=137" in session.output
    assert "--hypothesis-seed=" in session.output
    assert "rank 0 stood at" in session["test_strands"].text
    assert "Not shrunk" in session.output


def test_interpreter_flags_reach_the_ranks(make_project):
    source = """
        import sys, pytest
        @pytest.mark.mpi(n=1)
        def test_it(): assert sys.flags.utf8_mode == 1
    """
    wrapper = ["sh", "-c", f'shift; exec {sys.executable} -X utf8 "$@"', "sh"]
    assert make_project({"test_it.py": source}).run(under=wrapper).code == 0
