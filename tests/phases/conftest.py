import datetime
import json
import os
import resource
import tempfile
from pathlib import Path

import pytest

NOON = datetime.datetime(2025, 7, 10, 12)


class Archive:
    """Writes small workloads in the shape of MLPerf Storage's results, traps included."""

    def __init__(self, root):
        self.root = root

    def folder(self, system="fast", submitter="Acme", kind="checkpointing", division="closed"):
        return self.root / division / submitter / "results" / system / kind / "llama3-8b"

    def run(self, folder, write, read, start=0, end=100, name=None, summary=(), **metadata):
        start, end = (NOON + datetime.timedelta(seconds=offset) for offset in (start, end))
        run = folder / (name or f"{start:%Y%m%d_%H%M%S}")
        run.mkdir(parents=True)
        counts = {"num_checkpoints_write": write, "num_checkpoints_read": read}
        metadata = {
            "args": {"command": "run", "closed": False, **counts},
            "verification": "closed",
            "combined_params": {"checkpoint": dict.fromkeys(counts, 10)},
            **metadata,
        }
        summary = {
            "start": start.isoformat(),
            "end": end.isoformat(),
            "metric": {"checkpoint_size_GB": 100, "save_checkpoint_io_mean": float("nan")},
            "host_memory_GB": [256],
            **dict(summary),
        }
        (run / "checkpointing_20250710_120000_metadata.json").write_text(json.dumps(metadata))
        (run / "summary.json").write_text(json.dumps(summary))
        return run

    def split(self, folder, gap=20, **metadata):
        write = self.run(folder, 10, 0, **metadata)
        return write, self.run(folder, 0, 10, 100 + gap, 200 + gap, **metadata)


@pytest.fixture
def archive(tmp_path):
    return Archive(tmp_path / "archive")


def reads_from_a_device(folder):
    """Told by the kernel's count of blocks read, so that a bug of ours cannot skip our tests."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(os.urandom(1 << 16))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        os.pread(file.fileno(), 1 << 16, 0)
        return resource.getrusage(resource.RUSAGE_SELF).ru_inblock > before


@pytest.fixture(scope="session")
def disk_root():
    for folder in (tempfile.gettempdir(), "/var/tmp", Path(__file__).parent):
        if os.access(folder, os.W_OK) and reads_from_a_device(folder):
            return folder
    pytest.skip("no folder here can be evicted from the page cache")


@pytest.fixture
def disk(disk_root):
    """A folder that can be evicted, even where the temporary folder is in memory."""
    with tempfile.TemporaryDirectory(dir=disk_root) as folder:
        yield Path(folder)


@pytest.fixture
def tmpfs():
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text():
        pytest.skip("/dev/shm is not tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)
