"""Runs programs on MPI ranks and watches over them. Nothing here knows pytest.

`launch/` runs in the controller and starts a job. `supervisor/` runs beside each rank. They talk
over `channel`. The one public name, `check_comm`, tests a communicator.
"""

from pytest_hpcinvariants.mpi.sanity import check_comm

__all__ = ["check_comm"]
