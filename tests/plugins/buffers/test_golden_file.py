import re

import numpy as np
import pytest

from pytest_hpcinvariants.plugins.buffers.file_names import golden_stem


def test_bad_arguments_are_refused(buffers):
    with pytest.raises(ValueError, match="rtol=-1"):
        buffers.assert_stored([1.0], "u", rtol=-1)
    with pytest.raises(ValueError, match="atol=inf"):
        buffers.assert_stored([1.0], "u", atol=np.inf)
    with pytest.raises(TypeError, match="apply to numbers"):
        buffers.assert_stored(np.array(["a"]), "u", rtol=0.1)
    with pytest.raises(TypeError, match="array comes first"):
        buffers.assert_stored("u", np.zeros(2))


def test_only_the_flag_writes_and_a_later_change_fails(outcomes, pytester, monkeypatch):
    source = """
        import os, numpy as np, pytest
        DRIFT = float(os.environ.get("DRIFT", 0))

        @pytest.mark.parametrize("case", ["a", "A", "../b"])
        def test_exact(buffers, case):
            buffers.assert_stored([ord(case[0]), 1 + DRIFT], "u")

        def test_close(buffers):
            buffers.assert_stored(1 + DRIFT, "u", rtol=1e-6)
            buffers.assert_stored(1 + DRIFT, "v", rtol=1e-12)

        def test_one_name_twice(buffers):
            buffers.assert_stored(1.0, "u")
            buffers.assert_stored(2.0, "u")
    """
    for kind, text in outcomes(source).values():
        assert kind == "failure"
        assert "has no stored file" in text
        assert "--hpc-update-snapshots" in text
    assert not (pytester.path / "hpc_snapshots").exists()

    updated = outcomes(source, "--hpc-update-snapshots")
    assert "gave it different arrays" in updated.pop("test_one_name_twice").text
    assert {outcome.kind for outcome in updated.values()} == {"passed"}
    assert (
        len(list(pytester.path.glob("hpc_snapshots/test_it/*.npy"))) == 5
    )  # Not the disputed one.

    monkeypatch.setenv("DRIFT", "1e-9")
    drifted = outcomes(source)
    assert "'u' (float64, shape (2,)) differs bitwise in 1 of 2" in drifted["test_exact[A]"].text
    assert "[1]  1.0  ->  1.000000001" in drifted["test_exact[A]"].text
    assert "'v' (float64, shape ()) differs by more than rtol=1e-12" in drifted["test_close"].text
    assert "largest difference: 1e-09 absolute" in drifted["test_close"].text


def test_a_mismatch_keeps_its_evidence_until_the_test_passes(make_project):
    source = """
        import os, numpy as np, pytest
        U = np.arange(80.0).reshape(10, 8)
        U[5] += float(os.environ.get("DRIFT", 0))

        @pytest.mark.mpi(n=2)
        def test_parts(buffers, comm):
            rows = np.s_[5 * comm.rank : 5 * comm.rank + 5]
            buffers.assert_stored(U[rows], "u", part=rows)

        def test_no_ranks(buffers):
            buffers.assert_stored(U[5], "u", part=np.s_[:])

        def test_state(buffers, monkeypatch):
            monkeypatch.chdir("..")
            state = {"u": U}
            buffers.assert_stored(state, "after")
    """
    project = make_project({"test_it.py": source})
    assert project.run("--hpc-update-snapshots").code == 0
    cases = project.run("--hpc-plots=plots", env={"DRIFT": "0.5"}).cases
    assert "[5, 0:8] (from rank 1)" in cases["test_parts"].text
    assert "along the edges of parts" in cases["test_parts"].text
    assert 'state["u"] (float64, shape (10, 8)): 8 of 80' in cases["test_state"].text
    saved = {}
    for name, case in cases.items():
        [saved[name]] = set(re.findall(r"is saved in\n.* (\S+)", case.text))
        [picture] = set(re.findall(r"difference is in\n.* (\S+)", case.text))
        assert (project.folder / picture).read_bytes().startswith(b"\x89PNG")
    assert np.load(project.folder / saved["test_parts"])[4:6, 0].tolist() == [32, 40.5]

    assert project.run("-k", "state", "--hpc-all").code == 0  # On ranks it finds the same file.
    assert project.run("-k", "not parts").code == 0
    assert list(project.folder.glob("hpc_failures/*/*.np?")) == [
        project.folder / saved["test_parts"]
    ]


def test_rank_counts_share_a_file_under_the_markers_of_other_plugins(make_project):
    source = """
        import pytest
        @pytest.mark.parallel(nprocs=[1, 2])
        def test_new(buffers, comm):
            buffers.assert_stored([comm.size], "u", part=[0])

        @pytest.mark.mpi(ranks=[1, 2])
        def test_bare(buffers, comm):
            buffers.assert_stored([comm.size], "u", shared=True)

        @pytest.mark.parallel(nprocs=[1, 2])
        def test_old(buffers, comm):
            buffers.assert_stored([comm.size], "u", shared=True)
    """
    project = make_project({"test_it.py": source})
    for count in (1, 2):  # As the first version named them.
        stem = golden_stem(project.folder / "test_it.py", f"test_old[nprocs={count}]", "u", None)
        stem.parent.mkdir(parents=True, exist_ok=True)
        np.save(f"{stem}.npy", [count])
    cases = project.run("--hpc-update-snapshots", "-o", "hpc_parallel_marker=true").cases
    disputed = {name for name, case in cases.items() if "gave it different arrays" in case.text}
    assert sorted(name.partition("[")[0] for name in disputed) == ["test_bare", "test_new"]
    assert len(list(project.folder.glob("hpc_snapshots/*/*"))) == 2


def test_an_old_file_says_that_it_has_no_mask_until_an_update_adds_it(make_project):
    source = """
        import os, numpy as np
        def test_depth(buffers):
            buffers.assert_stored(np.ma.array([1.0, 2.0], mask=[0, "LOST" in os.environ]), "d")
    """
    project = make_project({"test_it.py": source})
    project.run("--hpc-update-snapshots")
    [file] = project.folder.glob("hpc_snapshots/*/*")
    np.save(file, [1.0, 2.0])
    assert "the mask of 'd' was not compared" in project.run(env={"LOST": "1"}).output
    project.run("--hpc-update-snapshots", env={"LOST": "1"})
    assert np.load(file)["ma_mask"].tolist() == [False, True]
