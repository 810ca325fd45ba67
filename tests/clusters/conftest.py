import contextlib
import os
import shutil
import subprocess

import pytest

from pytest_hpcinvariants.mpi.launch.vendors import find_installation


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=60)


@pytest.fixture(scope="session")
def is_open_mpi():
    return find_installation(os.environ).vendor.name == "Open MPI"


@pytest.fixture(scope="module")
def make_namespace():
    """Makes network namespaces that reach nothing but their own loopback."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.fail("these tests need root and iproute2")
    with contextlib.ExitStack() as stack:

        def make(label):
            name = f"hpcinv-{os.getpid()}-{label}"
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
            return name

        make.ip = ip
        yield make
