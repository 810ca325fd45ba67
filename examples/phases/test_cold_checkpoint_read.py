"""A checkpoint benchmark whose read figure is really the speed of memory, and its repair."""

import os

import pytest

from pytest_hpcinvariants import InvariantError
from pytest_hpcinvariants.phases import Structure

WRITE_THEN_READ = Structure([{"write": 10}, {"read": 10}], max_gap="30 s")


def write_checkpoints(folder, count):
    for step in range(count):
        (folder / f"step{step}.ckpt").write_bytes(os.urandom(256 * 1024))


def read_checkpoints(folder, count):
    for step in range(count):
        (folder / f"step{step}.ckpt").read_bytes()


def flush_by_syncing(folder):
    # The bug: fsync puts the pages on the disk, but leaves them in the cache too.
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def flush_by_dropping(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def folder(tmp_path, phases):
    """The temporary folder, unless it is in memory, where no read can be cold."""
    probe = tmp_path / "probe"
    probe.write_bytes(b"x")
    try:
        phases.evict(probe)
        phases.assert_cold(probe)
    except InvariantError:
        pytest.skip("tmp_path cannot be evicted: give --basetemp a new folder on a disk")
    probe.unlink()
    return tmp_path


@pytest.mark.phases(WRITE_THEN_READ)
@pytest.mark.parametrize(
    "flush",
    [
        pytest.param(flush_by_syncing, marks=pytest.mark.xfail(strict=True, reason="[page-cache]")),
        flush_by_dropping,
    ],
)
def test_the_read_comes_from_the_disk(phases, folder, flush):
    with phases.invocation(write=10):
        write_checkpoints(folder, 10)
    flush(folder)
    phases.assert_cold(folder)
    with phases.invocation(read=10):
        read_checkpoints(folder, 10)
