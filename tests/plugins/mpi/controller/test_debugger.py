import os
import sys

import pytest

SUITE = """
    import pytest
    pytestmark = pytest.mark.mpi(n=2)

    def test_fails(comm):
        residual = 700 + comm.rank
        assert comm.rank == 0
        comm.Barrier()

    def test_stops(comm):
        share = 100 + comm.rank
        comm.Barrier()
        breakpoint()
        total = comm.allreduce(share)
        assert total == 201

    def test_last(): pass
"""


@pytest.fixture
def project(make_project):
    return make_project({"test_it.py": SUITE})


@pytest.mark.parametrize("how", ["pool", "in place"])
def test_pdb_opens_in_the_failing_frame_of_the_failing_rank(project, bare_mpiexec, how):
    options = bare_mpiexec(2) if how == "in place" else {}
    session = project.run("--pdb", "-k", "fails", typed="p residual\ncontinue\n", **options)
    assert "[rank 1] (Pdb) 701" in session.output
    assert "debugging rank 1 of 2 -----\nrank 0 stood at:" in session.output
    assert session.outcomes == {"test_fails": "failed"}


def test_ranks_take_turns_at_a_breakpoint_and_the_run_goes_on(project):
    session = project.run("-k", "not fails", typed="p share\nrank 7\nc\np share\nc\n")
    assert "[rank 0] (Pdb) 100" in session.output
    assert "[rank 1] (Pdb) 101" in session.output
    assert "rank 7 has not stopped" in session.output
    assert session.outcomes == {"test_stops": "passed", "test_last": "passed"}


def test_trace_and_a_debugger_class_of_the_users(project):
    own = """
        import pdb
        class Own(pdb.Pdb):
            def do_hello(self, _): print("hello from Own")
    """
    project.write({"own.py": own})
    session = project.run("--trace", "--pdbcls=own:Own", "-k", "last", typed="hello\nc\nc\n")
    assert "hello from Own" in session.output
    assert session.outcomes == {"test_last": "passed"}


def test_in_a_terminal_the_timeout_waits_and_quit_ends_the_run(project):
    pexpect = pytest.importorskip("pexpect")
    arguments = ["-m", "pytest", "-p", "hpcinvariants", "-k", "not fails", "--hpc-timeout=3"]
    environ = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with pexpect.spawn(sys.executable, arguments, 120, cwd=project.folder, env=environ) as user:
        user.expect(r"\[rank (\d)\] \(Pdb\) ")
        other = 1 - int(user.match[1])
        user.sendline("import time; time.sleep(3.5); print('awa' + 'ke')")
        user.expect("awake")
        user.sendline(f"rank {other}")
        user.expect(rf"\[rank {other}\] \(Pdb\) ")
        user.sendline("p share")
        user.expect(f"10{other}")
        user.sendline("quit")
        user.expect("Quitting debugger")
        assert b"Timeout" not in user.before
        assert b"passed" not in user.before
        user.expect(pexpect.EOF)
    assert user.exitstatus == pytest.ExitCode.INTERRUPTED
