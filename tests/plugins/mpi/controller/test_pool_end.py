"""What goes wrong as fixtures and ranks end, and the chance to clean up before a kill."""

import signal

import pytest


def test_last_failed_runs_the_tests_of_a_pool_that_crashed_at_exit(make_project):
    source = """
        import atexit, os, pytest

        @pytest.mark.mpi(n=1)
        def test_on_ranks():
            if not os.environ.get("FIXED"): atexit.register(os.abort)

        def test_fails(): assert os.environ.get("FIXED")
        def test_passes(): pass
    """
    project = make_project({"test_it.py": source})
    assert project.run().code == 1
    again = project.run("--lf", env={"FIXED": "1"})
    assert again.outcomes == {"test_on_ranks": "passed", "test_fails": "passed"}
    assert (project.folder / ".pytest_cache/v/cache/lastfailed").read_text() == "{}"


def test_the_time_to_exit_is_that_of_the_most_patient_test(make_project):
    source = """
        import atexit, pytest

        @pytest.mark.mpi(n=1, timeout=6)
        def test_patient(): pass

        @pytest.mark.mpi(n=1, timeout=5)
        def test_last(comm): atexit.register(comm.recv)
    """
    session = make_project({"test_it.py": source}).run()
    assert "were killed after 6.00 s" in session["pool of 1 rank"].text


def test_an_expected_failure_hides_no_crash_at_exit(make_project):
    source = """
        import atexit, ctypes, os, pytest

        @pytest.mark.mpi(n=1)
        def test_damages_c():
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc.abort, None, None)

        @pytest.mark.mpi(n=1)
        def test_known_bug(): pytest.xfail()

        @pytest.mark.mpi(n=2)
        def test_damages_python(): atexit.register(os.abort)

        @pytest.mark.xfail
        @pytest.mark.mpi(n=2)
        def test_known_bug_strands(comm):
            assert comm.rank
            comm.recv()
    """
    session = make_project({"test_it.py": source}).run("--hpc-grace=0.1")
    assert "2 passed, 2 xfailed, 2 errors" in session.output


MODULE = """
    import pytest

    @pytest.fixture(scope="module")
    def mesh():
        yield
        assert __name__ != "test_a", "cannot free the mesh"

    @pytest.mark.mpi(n=1)
    def test_on_ranks(mesh): pass

    def test_serial(): pass
"""


def test_under_xdist_a_teardown_is_charged_to_its_own_module(make_project):
    pytest.importorskip("xdist")
    session = make_project({"test_a.py": MODULE, "test_b.py": MODULE}).run("-p", "xdist", "-n1")
    assert "4 passed, 1 error" in session.output
    assert "ERROR test_a.py" in session.output
    assert "cannot free the mesh" in session.output


BUSY = """
    import pathlib, signal, pytest

    @pytest.fixture(scope="session")
    def server(comm):
        yield
        pathlib.Path(f"session{comm.rank}").touch()

    @pytest.fixture
    def scratch(comm):
        yield
        pathlib.Path(f"fixture{comm.rank}").touch()

    @pytest.mark.mpi(n=2, timeout=200)
    def test_it(comm, server, scratch):
        if comm.rank:
            comm.recv()
            pathlib.Path("ready").touch()
            assert FAILS is False
            signal.pause()
        try:
            comm.send(None, dest=1); signal.pause()
        finally:
            pathlib.Path("finally").touch()
            while CLEANS_UP_FOR_EVER: signal.pause()
"""


def busy(make_project, fails, for_ever=False):
    source = BUSY.replace("FAILS", str(fails)).replace("CLEANS_UP_FOR_EVER", str(for_ever))
    return make_project({"test_it.py": source})


def cleaned_up(folder):
    names = ["finally", "fixture0", "fixture1", "session0", "session1"]
    return [name for name in names if not (folder / name).exists()] == []


def test_a_stranded_rank_cleans_up_and_is_reported_where_it_stood(make_project):
    session = busy(make_project, fails=True).run("--hpc-grace=500 ms")
    assert session.outcomes == {"test_it": "failed"}
    assert "500 ms later" in session["test_it"].text
    assert session["test_it"].text.endswith("signal.pause()")
    assert cleaned_up(session.folder)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_lets_the_ranks_clean_up_unless_it_comes_twice(make_project, wait_until, presses):
    project = busy(make_project, fails=False, for_ever=presses == 2)
    project.write({"conftest.py": "import signal; signal.signal(2, signal.default_int_handler)"})
    with project.start() as process:
        try:
            for awaited in ["ready", "finally"][:presses]:
                assert wait_until((project.folder / awaited).exists, 120)
                process.send_signal(signal.SIGINT)
            process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert cleaned_up(project.folder) == (presses == 1)
