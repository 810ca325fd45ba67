"""Times --hpc-mlperf on 1,000 workloads, and the page cache check, each beside a peer."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import best_time

from pytest_hpcinvariants.phases import check_mlperf
from pytest_hpcinvariants.phases.page_cache import check_cold

WORKLOADS = 1000
best = functools.partial(best_time, repeats=3, clock=time.perf_counter)
# Brings each file to 5 KiB, the size of those in the v2.0 results.
PADDING = {f"setting_{number}": "x" * 30 for number in range(100)}


def write_archive(root):
    """Split runs, of which every tenth has too long a gap."""
    for number in range(WORKLOADS):
        model = root / f"closed/org{number // 20}/results/system{number}/checkpointing/llama3-8b"
        late = "50" if number % 10 == 0 else "20"
        for name, write, start, end in [
            ("20250710_120000", 10, "12:00:00", "12:05:00"),
            ("20250710_120500", 0, f"12:05:{late}", "12:09:00"),
        ]:
            run = model / name
            run.mkdir(parents=True)
            args = {"num_checkpoints_write": write, "num_checkpoints_read": 10 - write}
            metadata = {"args": args, "verification": "closed", **PADDING}
            summary = {"start": f"2025-07-10T{start}", "end": f"2025-07-10T{end}", **PADDING}
            (run / f"checkpointing_{name}_metadata.json").write_text(json.dumps(metadata))
            (run / "summary.json").write_text(json.dumps(summary))


def run_pytest(folder, argument, expected):
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "pytest", "-p", "hpcinvariants", "-q", argument]
    output = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert expected in output.stdout, output.stdout + output.stderr


def show(label, ours, peer_label, peer):
    print(f"{label}: {ours:.3f} s, {ours / peer:.2f} times {peer_label} ({peer:.3f} s)")


def time_archive(folder):
    archive = folder / "archive"
    write_archive(archive)
    (folder / "test_empty.py").write_text(
        f"import pytest\n@pytest.mark.parametrize('n', range({WORKLOADS}))\ndef test(n): pass\n"
    )
    show(
        f"pytest --hpc-mlperf, {WORKLOADS:,} workloads",
        best(lambda: run_pytest(folder, f"--hpc-mlperf={archive}", "100 failed, 900 passed")),
        "as many empty tests",
        best(lambda: run_pytest(folder, "test_empty.py", f"{WORKLOADS} passed")),
    )
    show(
        f"check_mlperf, {WORKLOADS:,} workloads",
        best(lambda: check_mlperf(archive)),
        "finding and parsing the files",
        best(lambda: [json.loads(path.read_bytes()) for path in archive.rglob("*.json")]),
    )


def time_page_cache(folder):
    file = folder / "checkpoint"
    with file.open("wb") as stream:
        stream.truncate(64 << 30)
    if shutil.which("fincore"):
        show(
            "assert_cold, a sparse file of 64 GiB",
            best(lambda: check_cold(file).raise_for_errors()),
            "fincore",
            best(lambda: subprocess.run(["fincore", file], check=True, capture_output=True)),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        time_archive(Path(name))
        time_page_cache(Path(name))
