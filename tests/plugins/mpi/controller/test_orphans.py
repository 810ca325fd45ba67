import os
import signal
from pathlib import Path

import pytest

STUCK = """
    import ctypes, os, signal, subprocess, pytest

    @pytest.mark.mpi(n=2, timeout=200)
    def test_stuck(comm):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        subprocess.Popen(["sleep", "200"], start_new_session=bool(comm.rank))
        comm.Barrier()
        open(f"stuck{comm.rank}", "w").close()
        while True:
            ctypes.PyDLL(None).pause()  # holds the GIL
"""


def descendants(pid):
    children = [
        int(child)
        for listing in Path(f"/proc/{pid}/task").glob("*/children")
        for child in listing.read_text().split()
    ]
    return children + [each for child in children for each in descendants(child)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_nothing_outlives_pytest(make_project, wait_until, number):
    conftest = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    project = make_project({"test_it.py": STUCK, "conftest.py": conftest})
    with project.start() as process:
        started = []
        try:
            assert wait_until(lambda: len(list(project.folder.glob("stuck?"))) == 2, 120)
            started = descendants(process.pid)
            assert len(started) > 2 * 4  # for each rank: stub, supervisor, rank and `sleep`
            process.send_signal(number)
            assert wait_until(lambda: not any(map(is_running, [process.pid, *started])), 30)
        finally:
            process.kill()
            for pid in filter(is_running, started):
                os.kill(pid, signal.SIGKILL)


def test_a_crashed_pool_leaves_no_shared_memory(make_project):
    source = """
        import os, pytest
        @pytest.mark.mpi(n=2)
        def test_it(comm):
            with open(f"maps{comm.rank}", "w") as file:
                file.write(open("/proc/self/maps").read())
            comm.Barrier()
            os.abort()
    """
    session = make_project({"test_it.py": source}).run()
    assert session.outcomes == {"test_it": "failed"}
    mapped = [
        word for word in (session.folder / "maps0").read_text().split() if "/dev/shm/" in word
    ]
    assert mapped
    assert [path for path in mapped if Path(path).exists()] == []


def test_a_launcher_that_is_still_queued_ends_too(make_project, wait_until):
    project = make_project({"test_it.py": STUCK})
    with project.start("--hpc-launcher=sh -c 'touch queued; exec sleep 200'") as process:
        try:
            assert wait_until((project.folder / "queued").exists, 120)
            started = descendants(process.pid)
        finally:
            process.kill()
    assert started
    assert wait_until(lambda: not any(map(is_running, started)), 30)
