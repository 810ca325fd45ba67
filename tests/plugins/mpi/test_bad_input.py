import sys

import pytest

MARKED = """
    import pytest

    def test_serial(): pass

    @pytest.mark.mpi(n=2)
    def test_marked(): pass
"""
MISTAKES = {
    "mpi(n=0)": "n=0 must be a whole number of at least 1",
    'mpi(n="4")': "n='4' must be a whole number of at least 1, as in n=4",
    "mpi(n=True)": "n=True must be",
    "mpi(n=[2, -1])": "n=-1 must be",
    "mpi(n=[])": "names no rank count",
    "mpi(2, 3)": "too many positional arguments",
    "mpi(timout=3)": "no keyword 'timout' (did you mean 'timeout'?)",
    'mpi(timeout="soon")': "timeout='soon' is not a number of seconds",
    'mpi(isolate="no")': "must be True or False",
    'mpi(env={"A": None})': "env cannot set 'A' to None",
    "mpi(n=2, ranks=2)": "give only one of them",
}


def test_each_mistake_in_a_marker_fails_its_own_test(make_project):
    tests = (f"@pytest.mark.{m}\ndef test_{i}(): pass" for i, m in enumerate(MISTAKES))
    unmarked = [
        "def test_a(comm): pass",
        "def test_b(comm): pass",
        "def test_c(mpi_tmp_path): pass",
    ]
    source = "\n".join(["import pytest", *tests, *unmarked, "def test_serial(): pass"])
    session = make_project({"test_it.py": source}).run()
    for index, words in enumerate(MISTAKES.values()):
        assert session[f"test_{index}"].outcome == "error"
        assert session[f"test_{index}"].text.startswith(f"test_it.py::test_{index}: ")
        assert words in session[f"test_{index}"].text
    assert session["test_b"].text == (
        "test_it.py::test_b: the comm fixture needs MPI ranks: add @pytest.mark.mpi(n=...)"
    )
    assert "ERROR test_it.py::test_0 - n=0 must be" in session.output
    assert "ERROR test_it.py::test_b - the comm fixture needs" in session.output
    assert "the mpi_tmp_path fixture needs" in session["test_c"].text
    assert session["test_serial"].outcome == "passed"
    assert "pools started" not in session.output


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--hpc-ranks=0", "--hpc-ranks: '0' is not a whole number from 1*"),
        ("--hpc-timeout=soon", "--hpc-timeout: timeout='soon' is not a number of seconds*"),
        ("--hpc-launcher=mpiexec -f {hostfile}", "*go together*"),
    ],
)
def test_a_bad_option_is_a_usage_error(run, option, words):
    result = run(MARKED, option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: {words}"])


def test_without_mpi_other_tests_still_run(make_project):
    source = f"""{MARKED}
    @pytest.mark.skipif(True, reason="no MPI here")
    @pytest.mark.mpi(n=2)
    def test_guarded(): pass
    """
    session = make_project({"test_it.py": source}).run(env={"MPI4PY_LIBMPI": "/no/libmpi.so"})
    assert list(session.outcomes.values()) == ["passed", "error", "skipped"]
    assert "cannot load an MPI library" in session["test_marked"].text
    assert "pip install mpich" in session["test_marked"].text


N_WORLDS_OF_ONE = """
    import subprocess, sys
    for process in [subprocess.Popen(sys.argv[2:]) for _ in range(int(sys.argv[1]))]:
        process.wait()
"""


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--hpc-launcher=no-such-mpiexec", "'no-such-mpiexec' was not found"),
        ("--hpc-launcher=sh -c 'echo no slots; exit 3' {n}", "exited with code 3 before"),
        (f"--hpc-launcher={sys.executable} foreign.py {{n}}", "a world of 1 rank, not 2"),
        ("--hpc-launcher=env N={n} mpiexec -n 3", "a world of 3 ranks, not 2"),
        ("--hpc-hostfile=missing", "there is no file"),
    ],
    ids=["missing", "exits", "foreign", "miscounts", "hostfile"],
)
def test_a_launcher_that_does_not_work(make_project, option, words, installation, monkeypatch):
    monkeypatch.setenv("PATH", installation.launcher.rpartition("/")[0], prepend=":")
    project = make_project({"test_it.py": MARKED, "foreign.py": N_WORLDS_OF_ONE})
    session = project.run(option, "--hpc-timeout=0")
    assert session.outcomes == {"test_serial": "passed", "test_marked": "error"}
    assert words in session["test_marked"].text
    assert "--hpc-" in session["test_marked"].text


FAIL_ON_RANK_1 = "from mpi4py import MPI\nif MPI.COMM_WORLD.rank == 1: import missing_solver\n"


def test_an_import_error_on_one_rank_fails_only_that_module(make_project):
    marked = "import pytest\n@pytest.mark.mpi(n=2)\ndef test_{}(): pass"
    files = {"test_a.py": FAIL_ON_RANK_1 + marked.format("a"), "test_b.py": marked.format("b")}
    session = make_project(files).run("--hpc-timeout=0")
    assert session.outcomes == {"test_a": "error", "test_b": "passed"}
    assert "rank 1 could not collect this test" in session["test_a"].text
    assert "No module named 'missing_solver'" in session["test_a"].text


@pytest.mark.parametrize("file", ["conftest.py", "test_a.py"])
def test_an_import_error_that_strands_the_others(make_project, file):
    files = {file: FAIL_ON_RANK_1 + "MPI.COMM_WORLD.Barrier()", "test_it.py": MARKED}
    session = make_project(files).run("--hpc-timeout=0")
    assert session.outcomes == {"test_serial": "passed", "test_marked": "error"}
    assert "rank 1" in session["test_marked"].text
    assert "No module named 'missing_solver'" in session["test_marked"].text


RIVALS = {
    "pytest_mpi": """
        import pytest
        def pytest_collection_modifyitems(items):
            for item in items:
                if "mpi" in item.keywords: item.add_marker(pytest.mark.skip)
    """,
    "unknown_rival": """
        import pytest
        from _pytest.runner import runtestprotocol

        class Takeover:
            @pytest.hookimpl(tryfirst=True)
            def pytest_runtest_protocol(self, item, nextitem):
                return bool(runtestprotocol(item, nextitem=nextitem))

        def pytest_collection_finish(session):
            session.config.pluginmanager.register(Takeover())
    """,
}


@pytest.mark.parametrize("rival", RIVALS)
def test_a_rival_plugin_cannot_make_the_run_green(make_project, rival):
    session = make_project({"test_it.py": MARKED, f"{rival}.py": RIVALS[rival]}).run("-p", rival)
    assert session.outcomes == {"test_serial": "passed", "test_marked": "error"}
    assert "-p no:" in session["test_marked"].text
