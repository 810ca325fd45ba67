import os
import sys

import pytest

from pytest_hpcinvariants.mpi.launch import vendors


def test_the_probe_finds_the_librarys_launcher_behind_another_on_path(tmp_path):
    impostor = tmp_path / "mpiexec"
    impostor.write_text("#!/bin/sh\necho Some Other MPI\n")
    impostor.chmod(0o755)
    quick = vendors.find_installation(os.environ)
    # Any MPI4PY_ variable may pick another library, so this takes the slow way.
    environ = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "MPI4PY_RC_THREADS": "1"}
    probed = vendors.find_installation(environ)
    assert probed.vendor == quick.vendor
    assert probed.launcher.rpartition("/")[0] == quick.launcher.rpartition("/")[0]


@pytest.mark.parametrize(("version", "transport"), [("4.1.8", "vader"), ("5.0.11", "sm")])
def test_open_mpi_is_given_its_own_name_for_shared_memory(version, transport):
    vendor = next(each for each in vendors.VENDORS if each.name == "Open MPI")
    wheel = vendors.Installation(vendor, version, "mpiexec", is_wheel=True)
    assert transport in wheel.defaults(one_host=True)["OMPI_MCA_btl"].split(",")


def test_programs_are_found_in_an_environment_that_is_not_activated():
    found = vendors.resolve_program("pytest", {"PATH": "/nowhere"})
    assert found.rpartition("/")[0] == sys.executable.rpartition("/")[0]
