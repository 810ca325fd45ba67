"""Selects tests by their rank counts: `--hpc-only-ranks`, and the old plugins' ways."""

from __future__ import annotations

import inspect
import os
import re
import sys
import warnings
from pathlib import Path

import pytest

from pytest_hpcinvariants.mpi.launch.placement import placement
from pytest_hpcinvariants.plugins.mpi import compat, marker, settings
from pytest_hpcinvariants.plugins.options import get_ini
from pytest_hpcinvariants.wording import plural

_READS_MARKER = re.compile(rb"""(get_closest_marker|iter_markers)\((name=)?["']parallel["']""")


def label_rank_counts(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Add mpi-pytest's markers, for `-m "parallel[3]"` and `-m "parallel[match]"`."""
    if "parallel" not in compat.marker_names(config) or compat.is_active(config, "mpi-pytest"):
        return
    launched, registered = _launched_size() or 1, set()
    for item in items:
        count = _rank_count(item)
        for name in [f"parallel[{count}]", *["parallel[match]"] * (count == launched)]:
            if name not in registered:
                registered.add(name)
                config.addinivalue_line("markers", f"{name}: selects tests by their rank count.")
            item.add_marker(name)


def select(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("only_mpi", False):
        for item in items:
            if not marker.is_marked(item) and not item.get_closest_marker("mpi"):
                item.add_marker(pytest.mark.skip(reason="--only-mpi was given"))
    if (counts := settings.read(config).only_ranks) is not None:
        # A test with a bad marker has no count. It stays, or no shard would report it.
        others = [item for item in items if _rank_count(item) not in (*counts, None)]
        unwanted = set(others)
        items[:] = [item for item in items if item not in unwanted]
        config.hook.pytest_deselected(items=others)


def warn_of_unread_markers(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A suite that has lost mpi-pytest would otherwise pass, on one process."""
    if get_ini(config, "hpc_parallel_marker") is not None or _launched_size():
        return
    unread = [
        item for item in items if _looks_like_mpi_pytests(item) and not marker.is_marked(item)
    ]
    if unread and not _has_other_reader(config):
        text = (
            f"Nothing reads the `parallel` marker, so {plural(len(unread), 'test')} will run on "
            "one process. Set `hpc_parallel_marker = true` to run such tests on MPI ranks, or set "
            "it to false if the marker means something else here."
        )
        line = (unread[0].location[1] or 0) + 1
        message = warnings.WarningMessage(text, pytest.PytestWarning, str(unread[0].path), line)
        # Recorded, and not raised: a filter that makes errors of warnings would end the run here.
        config.hook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "when": "collect", "nodeid": "", "location": None}
        )


def _rank_count(item: pytest.Item) -> int | None:
    try:
        if not marker.is_marked(item):
            return 1
        spec = marker.read_spec(item)
    except ValueError:
        return None
    return spec.n or _launched_size() or spec.size(item.config)


def _launched_size() -> int | None:
    """The size of the world in which the user started pytest, if any."""
    place = placement(os.environ)
    return place.size if place and "PYTEST_HPC_POOL" not in os.environ else None


def _looks_like_mpi_pytests(item: pytest.Item) -> bool:
    mark = item.get_closest_marker("parallel")
    if mark is None or set(mark.kwargs) - {"nprocs"}:
        return False
    return "nprocs" in mark.kwargs or "mpi4py" in sys.modules


def _has_other_reader(config: pytest.Config) -> bool:
    """mpi-pytest itself, or a conftest that asks for the marker by its name."""
    conftests = (
        p for name, p in config.pluginmanager.list_name_plugin() if name.endswith("conftest.py")
    )
    sources = (
        Path(inspect.getfile(each)).read_bytes() for each in conftests if inspect.ismodule(each)
    )
    return compat.is_active(config, "mpi-pytest") or any(map(_READS_MARKER.search, sources))
