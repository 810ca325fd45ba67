"""What a pool's ranks are told at their start, so that they run pytest as the user did."""

from __future__ import annotations

import os
import random
import sys
from pathlib import Path

import pytest

from pytest_hpcinvariants.mpi.channel import Message
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.mpi import settings
from pytest_hpcinvariants.plugins.mpi.controller.live_output import wants_live_output
from pytest_hpcinvariants.plugins.mpi.marker import Spec

#: Options that only the controller may act on, with the values that turn them off.
CONTROLLER_ONLY: dict[str, object] = {
    # Selection by the cache, and stopping early.
    **dict.fromkeys(["lf", "failedfirst", "newfirst", "cacheclear"], False),
    **dict.fromkeys(["stepwise", "stepwise_skip", "stepwise_reset"], False),
    "maxfail": 0,
    # Debuggers, which would wait for a keyboard.
    **dict.fromkeys(["usepdb", "trace"], False),
    # Files of results: pytest's, pytest-html's, pytest-reportlog's and pytest-json-report's.
    **dict.fromkeys(["xmlpath", "pastebin", "debug", "htmlpath", "report_log", "json_report"]),
    # xdist.
    **{"numprocesses": None, "dist": "no", "distload": False, "looponfail": False, "tx": []},
}
DEBUGGER_ADVICE = (
    "A debugger cannot attach here: the test runs in other processes, which have no terminal. "
    "Use --showlocals or -s, or give each rank a terminal: "
    "`mpiexec -n N xterm -e pytest --pdb TEST`."
)
#: A file in each pool's folder. A rank that sees it shares a file system with the controller.
SIGNPOST = "controller"
_SEED = pytest.StashKey[int]()


def make_briefing(config: pytest.Config, folder: Path, spec: Spec) -> Message:
    plugins = [name for name in config.invocation_params.plugins or () if isinstance(name, str)]
    # mpi-pytest refuses tests on ranks that it did not start.
    plugins += ["pytest_hpcinvariants", "no:mpi-pytest"]
    options: dict[str, object] = {}
    if (randomly_seed := config.getoption("randomly_seed", None)) is not None:
        options["randomly_seed"] = randomly_seed
    python_path = spec.env.get("PYTHONPATH", "").split(os.pathsep)
    return {
        "arguments": [*(f"-p{name}" for name in plugins), *map(str, config.invocation_params.args)],
        "sys_path": [*filter(None, python_path), *settings.INITIAL_SYS_PATH],
        "sys_argv": sys.argv,
        "options": options,
        "folder": str(folder),
        "size": spec.size(config),
        "live": wants_live_output(config),
        "seed": run_seed(config),
    }


def make_pool_folder(config: pytest.Config, serial: int) -> Path:
    folder = pytest_private.base_temporary_folder(config) / f"mpi-pool{serial}"
    folder.mkdir()
    (folder / SIGNPOST).touch()
    return folder


def run_seed(config: pytest.Config) -> int:
    """For Hypothesis, which must draw the same examples on every rank."""
    return config.stash.setdefault(_SEED, random.SystemRandom().getrandbits(32))
