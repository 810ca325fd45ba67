"""The mailbox race in a C++ program, which needs no change and no special build."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not (shutil.which("c++") and shutil.which("cc")),
    reason="needs Linux, and a C and a C++ compiler",
)


def build(folder, *flags):
    source, program = Path(__file__).with_name("mailbox.cpp"), folder / "mailbox"
    subprocess.run(
        ["c++", "-std=c++17", "-g", "-pthread", *flags, source, "-o", program], check=True
    )
    return program


@pytest.mark.xfail(strict=True, reason="the waiter does not look at 'done' again")
def test_the_buggy_cpp_mailbox(deadline_race, tmp_path):
    deadline_race.native([build(tmp_path)])


def test_the_repaired_cpp_mailbox(deadline_race, tmp_path):
    deadline_race.native([build(tmp_path, "-DREPAIRED")], strict=True)
