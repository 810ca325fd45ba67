"""The spellings of pytest-mpi, pytest-isolate-mpi and mpi-pytest, and those plugins as rivals."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import pytest

from pytest_hpcinvariants.plugins.mpi import settings
from pytest_hpcinvariants.plugins.options import bind_marker, get_ini
from pytest_hpcinvariants.plugins.ranks import WORLD

_NAMES = pytest.StashKey[tuple[str, ...]]()
_SECONDS = {"s": 1, "m": 60, "h": 3600}
_OLD_KEYWORDS = ["min_size", "ranks", "unit", "threads"]
_FOLDERS = frozenset({"mpi_tmp_path", "mpi_tmpdir", "mpi_file_name"})
#: Each plugin's name in pytest, its distribution, and the marker that it would act on.
_RIVALS = [
    ("pytest_mpi", "pytest-mpi", "mpi"),
    ("pytest_isolate_mpi", "pytest-isolate-mpi", "mpi"),
    ("mpi-pytest", "mpi-pytest", "parallel"),
]


def add_options(parser: pytest.Parser) -> None:
    help = "Read the `parallel` marker as mpi-pytest does."
    parser.addini("hpc_parallel_marker", help, type="bool", default=None)


def accept_old_options(parser: pytest.Parser, args: list[str]) -> None:
    """Only when given, and last: pytest-mpi, or a conftest's copy of it, defines them too."""
    for flag in {"--with-mpi", "--only-mpi"}.intersection(args):
        if flag in parser.parse_known_and_unknown_args([flag])[1]:
            parser.addoption(flag, action="store_true", help="Accepted as pytest-mpi spells it.")


def register_markers(config: pytest.Config) -> None:
    lines = [
        "mpi_skip: skip this test when it runs on MPI ranks.",
        "mpi_break: another name for mpi_skip.",
        "mpi_xfail: expect this test to fail when it runs on MPI ranks.",
    ]
    if "parallel" in marker_names(config):
        lines.append("parallel(nprocs=3): run this test on nprocs MPI ranks.")
    for line in lines:
        config.addinivalue_line("markers", line)


def marker_names(config: pytest.Config) -> tuple[str, ...]:
    if _NAMES not in config.stash:
        parallel = get_ini(config, "hpc_parallel_marker")
        config.stash[_NAMES] = ("mpi", "parallel") if parallel else ("mpi",)
    return config.stash[_NAMES]


def translate(mark: pytest.Mark) -> tuple[pytest.Mark, dict[str, Any]]:
    """Split a marker into one with our keywords, and what its other keywords mean."""
    if mark.name == "parallel":
        nprocs = bind_marker(mark, ["nprocs"], positional=1).get("nprocs", 3)
        if isinstance(nprocs, list | tuple) and len(nprocs) == 1:
            nprocs = nprocs[0]
        return pytest.mark.mpi.mark, {"n": nprocs, "id_format": "nprocs={}"}
    old = {key: value for key, value in mark.kwargs.items() if key in _OLD_KEYWORDS}
    if not old:
        return mark, {}
    ours = {key: value for key, value in mark.kwargs.items() if key not in old}
    meaning: dict[str, Any] = {"min_size": old["min_size"]} if "min_size" in old else {}
    if "ranks" in old:
        if "n" in ours or mark.args:
            raise ValueError("ranks is another name for n: give only one of them")
        ranks = old["ranks"]
        meaning |= {"n": [ranks] if isinstance(ranks, int) else ranks, "id_format": "{}"}
    if "unit" in old and "timeout" in ours:
        if old["unit"] not in _SECONDS or not isinstance(ours["timeout"], int | float):
            raise ValueError('unit must be "s", "m" or "h", and goes with a number for timeout')
        meaning["timeout"] = ours["timeout"] * _SECONDS[old["unit"]]
    if "threads" in old:
        meaning["env"] = {"OMP_NUM_THREADS": str(old["threads"])}
    return pytest.mark.mpi(*mark.args, **ours).mark, meaning


def is_active(config: pytest.Config, plugin: str) -> bool:
    return config.pluginmanager.get_plugin(plugin) is not None


def expects_ranks(item: pytest.Item) -> bool:
    """True for an unmarked test that pytest-mpi would have served under `mpiexec`."""
    if is_active(item.config, "pytest_mpi"):
        return False
    markers = map(item.get_closest_marker, ["mpi_skip", "mpi_break", "mpi_xfail"])
    return any(markers) or not _FOLDERS.isdisjoint(getattr(item, "fixturenames", ()))


def apply_on_rank(item: pytest.Item) -> None:
    if item.get_closest_marker("mpi_skip") or item.get_closest_marker("mpi_break"):
        item.add_marker(pytest.mark.skip(reason="marked mpi_skip"))
    if item.get_closest_marker("mpi_xfail"):
        item.add_marker(pytest.mark.xfail(reason="marked mpi_xfail"))


def rival(item: pytest.Item) -> str | None:
    """The complaint, if another plugin would skip this test or take it over."""
    for name, distribution, marker in _RIVALS:
        is_read = marker in marker_names(item.config) and is_active(item.config, name)
        if is_read and item.get_closest_marker(marker):
            return (
                f"{distribution} also acts on the {marker} marker, and would skip this test or "
                f"take it over. Uninstall it, or pass `-p no:{name}`."
            )
    return None


@pytest.fixture
def mpi_tmpdir(request: pytest.FixtureRequest) -> Any:
    """A new temporary folder as a `py.path.local`, the same one on all ranks."""
    return importlib.import_module("py").path.local(_folder(request))


@pytest.fixture
def mpi_file_name(request: pytest.FixtureRequest) -> str:
    """The name of an HDF5 file that does not exist yet, the same on all ranks."""
    return str(_folder(request) / "file.hdf5")


def _folder(request: pytest.FixtureRequest) -> Path:
    # pytest-mpi serves unmarked tests too, as a world of one.
    is_rank = WORLD in request.config.stash or settings.read(request.config).in_place
    folder: Path = request.getfixturevalue("mpi_tmp_path" if is_rank else "tmp_path")
    return folder
