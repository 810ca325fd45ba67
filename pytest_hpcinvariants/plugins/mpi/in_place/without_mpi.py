"""Keeps the controller that was forked from rank 0 away from MPI.

A conftest written for `mpiexec pytest` may communicate in any hook, and a call from this copy
would hang, or corrupt rank 0's own state.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NoReturn

import pytest
from mpi4py import MPI

from pytest_hpcinvariants import calls

#: The ranks run a conftest's other hooks, and only there can those communicate.
_REPORTING_HOOKS = (
    "pytest_runtest_log",
    "pytest_report_",
    "pytest_terminal_summary",
    "pytest_warning_recorded",
    "pytest_hpc_finding",
)


class _CannotCommunicate(RuntimeError):
    pass


def leave_mpi(config: pytest.Config) -> None:
    methods = [*calls.methods_of(MPI.Comm), *calls.methods_of(MPI.Intracomm)]
    harmless = [m for m in methods if m.name.startswith(("Get_", "Is_")) or _is_property(m.name)]
    calls.listen({m: _refuse for m in methods if m not in harmless}, calls.Layer.REPLACE)
    plugins = config.pluginmanager
    for name, conftest in plugins.list_name_plugin():
        if name.endswith("conftest.py") and conftest is not None:
            plugins.unregister(conftest)
            stand_in = types.ModuleType(f"{name}, reporting only")
            for hook, function in vars(conftest).items():
                if hook.startswith(_REPORTING_HOOKS):
                    setattr(stand_in, hook, _until_it_communicates(function, config))
            plugins.register(stand_in)


def _is_property(name: str) -> bool:
    return not callable(getattr(MPI.Intracomm, name))


def _until_it_communicates(hook: Callable[..., Any], config: pytest.Config) -> Callable[..., Any]:
    if inspect.isgeneratorfunction(hook):
        return hook

    @functools.wraps(hook)
    def guarded(*args: Any) -> Any:
        try:
            return hook(*args)
        except _CannotCommunicate as error:
            warning = pytest.PytestWarning(f"{hook.__name__} was cut short: {error}")
            config.issue_config_time_warning(warning, stacklevel=1)
            return None

    return guarded


def _refuse(call: object) -> NoReturn:
    raise _CannotCommunicate(
        "the process that writes the merged report is no rank, so it cannot communicate. "
        "Do that in a fixture, or in pytest_sessionfinish."
    )
