"""One real run of every fault, each followed by a healthy test."""

import re
from pathlib import Path

import pytest

FAULTS = Path(__file__).with_name("cases") / "faults.py"
NAMES = re.findall(r"^def (test_\w+)", FAULTS.read_text(), re.MULTILINE)
HEALTHY = f"""
    import pytest
    from mpi4py import MPI

    @pytest.mark.mpi(n=3)
    @pytest.mark.parametrize("after", {NAMES})
    def test_healthy(comm, after):
        assert comm.allreduce(1) == 3
        assert not comm.Iprobe(MPI.ANY_SOURCE)
"""
EXPECTED = {
    "test_assertion_on_one_rank": ("failed", "^rank 2 failed:", "assert 2 != 2"),
    "test_two_kinds_of_failure": (
        "failed",
        "ranks 0,2 failed; as on rank 0:",
        "rank 2: assert 2 == 99",
        "rank 1 failed:",
        "KeyError",
    ),
    "test_raise_while_others_wait": (
        "failed",
        "^rank 1 failed:",
        "ValueError: boom",
        r"ranks 0,2 stood at:\s+test_faults.py:\d+: in test_raise\w+\s+comm.Barrier\(\)",
    ),
    "test_fixture_error_while_others_wait": (
        "error",
        "^rank 1 failed:",
        "no mesh file",
        "ranks 0,2 stood at:",
    ),
    "test_teardown_error_while_others_wait": (
        "error",
        "cannot unlink",
        "ranks 0-1 stood in a fixture's teardown at:",
    ),
    "test_segfault": (
        "failed",
        "^rank 1 died of SIGSEGV",
        r"ctypes.string_at\(0\)",
        r"\| about to read address 0",
        "ranks 0,2 stood at:",
    ),
    "test_sigkill": ("failed", "^rank 2 died of SIGKILL", "ranks 0-1 stood at:"),
    "test_abort_0": ("failed", "^rank 2 called MPI_Abort with code 0", r"comm.Abort\(0\)"),
    "test_abort_0_from_c": ("failed", "^rank 2 (aborted the job|exited with code 0)"),
    "test_os_exit_0": ("failed", r"^rank 0 called os._exit\(0\):", "in test_os_exit_0"),
    "test_exit_0_from_c": ("failed", "^rank 1 exited with code 0:", r"CDLL\(None\).exit\(0\)"),
    "test_deadlock_with_the_gil_held": (
        "failed",
        "^Timeout",
        r"rank 0 stood at:.*pause\(\)",
        "ranks 1-2 stood at:",
        r"in receive_from_neighbour\s+return comm.recv",
    ),
    "test_stray_message": ("failed", r"^\[unreceived-message\]", "rank 0 to rank 2.*tag 7, 5 B"),
    "test_all_skip": ("skipped", "no GPU"),
    "test_some_skip": ("passed",),
    "test_some_skip_and_the_rest_block": (
        "failed",
        "^Timeout",
        r"likely cause: rank 1 skipped \(no input here\)",
    ),
    "test_binary_flood": ("failed", "^ranks 0-2 failed"),
    "test_strict_xfail_on_one_rank": ("xfailed",),
    "test_strict_xfail_that_passes": ("failed", r"XPASS\(strict\)\] should fail"),
    "test_xfail_of_a_crash": ("xfailed",),
    "test_xfail_of_a_timeout": ("xfailed",),
    "test_xfail_of_something_else": ("failed", "died of SIGABRT"),
    "test_isolated_abort_at_exit": ("failed", "^rank 1 died of SIGABRT .* at exit"),
}


@pytest.fixture(scope="module")
def session(make_project):
    project = make_project({"test_faults.py": FAULTS, "test_healthy.py": HEALTHY})
    pairs = ((f"test_faults.py::{n}", f"test_healthy.py::test_healthy[{n}]") for n in NAMES)
    return project.run(*(nodeid for pair in pairs for nodeid in pair), "--hpc-timeout=60")


@pytest.mark.parametrize("name", NAMES)
def test_a_fault_is_one_result_and_spares_the_next_test(session, name):
    outcome, *patterns = EXPECTED[name]
    assert session[name].outcome == outcome
    for pattern in patterns:
        assert re.search(pattern, session[name].text, re.DOTALL), pattern
    assert session[f"test_healthy[{name}]"].outcome == "passed"


def test_nothing_else_is_reported(session):
    assert session.code == 1
    assert len(session.cases) == 2 * len(NAMES)


def test_no_frame_of_pytest_or_ours_is_shown(session):
    assert not re.search(r"_pytest/|pluggy/|pytest_hpcinvariants/", session.output)


def test_skips_and_output_are_shown_with_their_ranks(session):
    assert "test_some_skip: passed, but ranks 1-2 skipped (only the root writes)" in session.output
    assert re.search(r"Captured stdout( call)?, rank 2 -+\nhello from 2", session.output)


def test_a_flood_is_cut_and_cannot_drive_the_terminal(session):
    assert "bytes left out" in session.output
    assert len(session.output) < 400_000
    assert "\x07" not in session.output


AT_EXIT = """
    import atexit, os, signal, pytest

    @pytest.mark.mpi(n=2, timeout=1)
    def test_passes(comm):
        def on_the_way_out():
            {}
        if comm.rank == 1:
            atexit.register(on_the_way_out)
"""


@pytest.mark.parametrize(
    ("action", "words"),
    [("os.abort()", "rank 1 died of SIGABRT"), ("while True: signal.pause()", "hung at exit")],
)
def test_trouble_at_exit_fails_the_run_and_names_the_pools_tests(make_project, action, words):
    session = make_project({"test_it.py": AT_EXIT.format(action)}).run()
    assert session.code == 1
    assert session.outcomes == {"test_passes": "passed", "pool of 2 ranks": "error"}
    for expected in (words, "in on_the_way_out", "test_it.py::test_passes"):
        assert expected in session["pool of 2 ranks"].text


def test_pytest_exit_on_one_rank_ends_the_run(run):
    result = run("""
        import pytest
        @pytest.mark.mpi(n=2)
        def test_it(comm):
            if comm.rank: pytest.exit("enough", returncode=7)
            comm.Barrier()
    """)
    assert result.ret == 7
    result.stdout.fnmatch_lines(["*rank 1: enough*"])


def test_an_xfail_hides_no_error_of_a_session_fixture(make_project):
    source = """
        import os, pytest
        pytestmark = pytest.mark.mpi(n=2)

        @pytest.fixture(scope="session")
        def solver():
            yield
            raise OSError("leaked")

        def test_forks(solver, comm):
            if child := os.fork():
                os.waitpid(child, 0)
                pytest.xfail("only the parent counts") if comm.rank else None

        def test_later(): pass
    """
    session = make_project({"test_it.py": source}).run("--keep-duplicates", *["test_it.py"] * 2)
    assert session.outcomes["test_forks"] == "xfailed"
    assert session.outcomes["test_later"] == "passed"
    assert "OSError: leaked" in session["pool of 2 ranks"].text


def test_pytest_exit_on_all_ranks_is_as_in_pytest_but_hides_no_later_error(make_project):
    source = """
        import os, pytest

        @pytest.fixture(scope="session")
        def audit():
            yield
            assert not os.environ.get("UNBALANCED")

        @pytest.mark.mpi(n=2)
        def test_it(audit): pytest.exit("converged", returncode=0)
    """
    project = make_project({"test_it.py": source})
    assert project.run().code == 0
    assert project.run(env={"UNBALANCED": "1"}).code != 0


def test_unittests_expected_failure_is_met_by_one_rank(make_project):
    source = """
        import unittest, pytest
        from mpi4py import MPI

        @pytest.mark.mpi(n=2)
        class Case(unittest.TestCase):
            @unittest.expectedFailure
            def test_on_one(self): assert MPI.COMM_WORLD.rank

            @unittest.expectedFailure
            def test_on_none(self): pass
    """
    session = make_project({"test_it.py": source}).run()
    assert session.outcomes == {"test_on_one": "xfailed", "test_on_none": "failed"}


def test_stacks_need_no_signal_and_wake_no_sleep(make_project):
    source = """
        import ctypes, signal, pytest

        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, lambda *_: None)

        @pytest.mark.mpi(n=2, timeout=1)
        def test_it(comm):
            library = ctypes.PyDLL(None) if comm.rank else ctypes.CDLL(None)
            library.sleep(1000)
    """
    session = make_project({"test_it.py": source}).run()
    assert re.search(r"ranks 0-1 stood at:.*library.sleep", session["test_it"].text, re.DOTALL)
