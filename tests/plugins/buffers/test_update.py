"""An update writes only what the whole run agrees on, and only at its end."""

import numpy as np
import pytest

UPDATE = "--hpc-update-snapshots"
SOURCE = """
    import os, signal, numpy as np, pytest
    VERSION, FAULT = float(os.environ.get("VERSION", 1)), os.environ.get("FAULT")

    @pytest.mark.mpi(n=[1, 2])
    def test_counts(buffers, comm):
        u = np.full(4, VERSION + (FAULT == "differ" and comm.size == 2))
        mine = np.s_[comm.rank :: comm.size]
        buffers.assert_stored(u[mine], "u", part=mine)

    @pytest.mark.mpi(n=[1, 2])
    def test_breaks(buffers, comm):
        assert not (FAULT == "differ" and comm.size == 2)
        buffers.assert_stored(5 if FAULT == "differ" else VERSION, "u", shared=True)

    @pytest.fixture
    def stores(buffers):
        buffers.assert_stored(0, "before")
        yield
        buffers.assert_stored(0, "after")

    def test_gives_up(stores):
        pytest.skip()

    def test_serial(buffers):
        buffers.assert_stored({"u": VERSION} if FAULT == "container" else VERSION, "u")

    def test_steady(buffers):
        buffers.assert_stored(1 + 1e-9 * VERSION, "u", rtol=1e-6)

    def test_last():
        if FAULT == "exit":
            pytest.exit("enough", returncode=0)
        if FAULT and FAULT.startswith("SIG"):
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
            os.kill(os.getpid(), getattr(signal, FAULT))
"""


@pytest.fixture(scope="module")
def first_files(make_project):
    project = make_project({"test_it.py": SOURCE})
    session = project.run(UPDATE)
    assert (session.code, "snapshot files written: 4" in session.output) == (0, True)
    return golden_files(project)


@pytest.fixture
def project(make_project, first_files):
    project = make_project({"test_it.py": SOURCE})
    (project.folder / "hpc_snapshots/test_it").mkdir(parents=True)
    for name, contents in first_files.items():
        (project.folder / "hpc_snapshots/test_it" / name).write_bytes(contents)
    return project


def golden_files(project):
    files = (path for path in project.folder.glob("hpc_snapshots/**/*") if path.is_file())
    return {path.name: path.read_bytes() for path in files}


def rewritten(project, first_files):
    now = golden_files(project)
    assert now.keys() == first_files.keys()
    assert not (project.folder / ".hpc_candidates").exists()
    return sorted(name.split(".")[0] for name in now if now[name] != first_files[name])


@pytest.mark.parametrize("version", ["1", "5"], ids=["one count is as stored", "both are new"])
def test_rank_counts_that_disagree_or_fail_keep_their_file(project, first_files, version):
    # Each rank count gets a worker of its own, so no worker sees the disagreement.
    conftest = """
        import pytest
        @pytest.hookimpl(tryfirst=True)
        def pytest_collection_modifyitems(items):
            for item in items:
                item.add_marker(pytest.mark.xdist_group(str("n=2" in item.name)))
        def pytest_configure(config):
            config.addinivalue_line("markers", "xdist_group")
    """
    xdist = ["-p", "xdist", "-n", "2", "--dist=loadgroup"] if version == "1" else []
    project.write({"conftest.py": conftest})
    session = project.run(UPDATE, *xdist, env={"VERSION": version, "FAULT": "differ"})
    assert session.code == 1
    [dispute] = [
        c for name, c in session.cases.items() if "counts" in name and c.outcome != "passed"
    ]
    assert "gave it different arrays, so it stays as it was" in dispute.text
    assert "not written, since its tests failed or disagree" in session.output
    assert rewritten(project, first_files) == ([] if version == "1" else ["test_serial"])


def test_under_mpiexec_the_files_are_written_once(project, first_files, bare_mpiexec):
    session = project.run(
        UPDATE, **{**bare_mpiexec(2), "env": {**bare_mpiexec(2)["env"], "VERSION": "5"}}
    )
    assert session.code == 0
    assert session.output.count("snapshot files written: 3") == 1
    assert rewritten(project, first_files) == ["test_breaks", "test_counts", "test_serial"]
    assert np.load(next(project.folder.glob("hpc_snapshots/*/test_counts*"))).tolist() == [5] * 4


@pytest.mark.parametrize("fault", ["SIGINT", "exit"])
def test_an_interrupted_update_writes_nothing(project, first_files, fault):
    session = project.run(UPDATE, "-k", "serial or last", env={"VERSION": "5", "FAULT": fault})
    assert "not written, since the run was cut short" in session.output
    assert rewritten(project, first_files) == []


def test_a_killed_update_leaves_the_files_and_the_next_clears_up(project, first_files):
    project.run(UPDATE, "-k", "serial or last", env={"VERSION": "5", "FAULT": "SIGKILL"})
    assert golden_files(project) == first_files
    assert list(project.folder.glob(".hpc_candidates/*.npy"))
    project.run(UPDATE, "-k", "serial", env={"FAULT": "container"})
    assert [name[-4:] for name in golden_files(project) if "serial" in name] == [".npz"]
    assert not (project.folder / ".hpc_candidates").exists()
