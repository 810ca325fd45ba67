import os
import shutil

import pytest

from pytest_hpcinvariants.phases import check_mlperf
from pytest_hpcinvariants.phases.mlperf import find_workloads


def found(folder):
    return {workload.name: len(workload.runs) for workload in find_workloads(folder)}


def test_any_folder_within_an_archive_gives_the_same_workload(archive):
    write, _ = archive.split(archive.folder())
    (write / "dlio_config").mkdir()
    folder = write / "dlio_config"
    while folder != archive.root.parent:
        assert found(folder) == {"closed/Acme/fast/llama3-8b": 2}
        folder = folder.parent


def test_real_layouts_are_found_and_lookalikes_are_not(archive):
    submitter = archive.root / "closed" / "Acme"
    archive.split(archive.folder("short", kind="checkpoint"))
    archive.run(archive.folder("suffix"), 10, 10, name="20250710_120000_16N_write")
    archive.run(archive.folder("wide", division="open"), 10, 10)
    archive.run(archive.folder("flat").parent, 10, 10, name="llama3-8b")
    (archive.folder("suffix") / "logs").mkdir()
    (archive.folder("suffix") / "results.json").touch()
    training = submitter / "results/short/training/unet3d/run/20250710_120000"
    training.mkdir(parents=True)
    (training / "summary.json").touch()
    (training / "training_20250710_120000_metadata.json").touch()
    for lookalike in (submitter / "code", archive.root / "code-1a", archive.root / ".git"):
        archive.run(lookalike / "tests/checkpointing/llama3-8b", 1, 1)
    (archive.root / "code-1a/.code-hash.json").touch()
    assert found(archive.root) == {
        "closed/Acme/flat/llama3-8b": 1,
        "closed/Acme/short/llama3-8b": 2,
        "closed/Acme/suffix/llama3-8b": 1,
        "open/Acme/wide/llama3-8b": 1,
    }
    assert check_mlperf(archive.root).findings == []


def test_a_results_folder_outside_an_archive_is_found(archive):
    archive.split(archive.root / "nvme" / "checkpointing" / "llama3-8b")
    assert found(archive.root) == {"archive/nvme/llama3-8b": 2}


def test_workloads_of_the_same_name_stay_apart(archive):
    archive.split(archive.folder(kind="checkpoint"))
    archive.split(archive.folder(kind="checkpointing"))
    assert list(found(archive.root).values()) == [2, 2]


def test_links_are_followed_but_never_in_circles_or_twice(archive, tmp_path):
    write, read = archive.split(archive.folder())
    (archive.folder() / "latest").symlink_to(read.name)
    (archive.folder() / "loop").symlink_to(archive.root)
    (archive.root / "up").symlink_to(tmp_path)
    archive.split(tmp_path / "elsewhere/results/far/checkpointing/llama3-8b")
    (archive.root / "closed" / "Linked").symlink_to(tmp_path / "elsewhere")
    assert found(archive.root) == {
        "closed/Acme/fast/llama3-8b": 2,
        "closed/Linked/far/llama3-8b": 2,
    }
    assert found(write) == {"closed/Acme/fast/llama3-8b": 2}


def test_lost_runs_fail_and_do_not_vanish(archive):
    archive.folder("no-runs").mkdir(parents=True)
    _, read = archive.split(archive.folder("empty-run"), verification="open")
    shutil.rmtree(read)
    read.mkdir()
    empty_run, no_runs = check_mlperf(archive.root).findings
    assert "metadata.json is missing" in empty_run.message
    assert "the workload has no run" in no_runs.message


def test_a_workload_copied_out_of_its_archive_keeps_its_damaged_run(archive):
    _, read = archive.split(archive.root, verification="open")
    next(read.glob("*_metadata.json")).unlink()
    assert "metadata.json is missing" in str(check_mlperf(archive.root))


def test_a_folder_that_cannot_be_listed_fails(archive, monkeypatch):
    archive.split(archive.folder())
    archive.split(archive.folder(submitter="Locked"))
    scandir = os.scandir

    def refusing(path):  # permissions do not stop root
        if str(path).endswith("Locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    report = check_mlperf(archive.root)
    assert (report.ok, len(report.gaps)) == (False, 1)
    assert "cannot be listed: Permission denied" in str(report)


def test_a_folder_with_no_workload_is_an_error(tmp_path):
    (tmp_path / "results.tar").touch()
    for name, message in [("", "no checkpointing"), ("x", "not exist"), ("results.tar", "unpack")]:
        with pytest.raises(ValueError, match=message):
            check_mlperf(tmp_path / name)
