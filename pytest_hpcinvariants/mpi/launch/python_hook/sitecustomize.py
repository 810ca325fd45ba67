"""Makes a Python program under the `mpiexec` fixture exit when it raises.

Left alone, that rank would wait in MPI_Finalize for the others, which are waiting for it. The
fixture puts this folder first on PYTHONPATH, so the program may be any Python's, even an old one.
"""

import atexit
import contextlib
import os
import sys


def _skip_finalize_after_an_exception() -> None:
    # The interpreter sets it when it prints a traceback. Pytest sets it too, but not from the top.
    traceback = getattr(sys, "last_traceback", None)
    if traceback is not None and traceback.tb_frame.f_back is None and "mpi4py.MPI" in sys.modules:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _step_aside() -> None:
    """Leave the search path as it was, and run the `sitecustomize` that this one hides."""
    folder = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    rest = [entry for entry in os.environ.pop("PYTHONPATH").split(os.pathsep) if entry != folder]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    ours = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        __import__(__name__)
    sys.modules.setdefault(__name__, ours)


atexit.register(_skip_finalize_after_an_exception)
_step_aside()
