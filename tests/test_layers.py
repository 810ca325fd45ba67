"""Imports only go down: plugins, then the families, then the modules at the bottom."""

import ast
import importlib
from pathlib import Path

import pytest

import pytest_hpcinvariants

PACKAGE = Path(pytest_hpcinvariants.__file__).parent
BOTTOM = {"findings", "units", "frames", "wording", "dates", "text", "interpose", "native_build"}
FAMILIES = {"mpi", "sanitizer", "buffers", "bandwidth", "phases", "races"}
MAY_IMPORT = {
    **dict.fromkeys(BOTTOM, BOTTOM),
    "calls": BOTTOM | {"calls"},
    **{name: BOTTOM | {"calls", name} for name in FAMILIES},
    "sanitizer": BOTTOM | {"calls", "sanitizer", "buffers"},
    "plugins": BOTTOM | FAMILIES | {"calls", "plugins", "hookspecs", "pytest"},
    "hookspecs": {"findings", "pytest"},
    "__init__": {"findings"},
    "plugin": set(),
    "_entry": set(),
}
PUBLIC = {
    "": "Finding InvariantError InvariantWarning Report",
    ".mpi": "check_comm",
    ".buffers": "Layout Snapshot inspect_buffer register_type rules",
    ".bandwidth": "Ceiling CeilingReport Recorder SharedLink Transfers read_trace",
    ".phases": "Invocation MLPERF_CHECKPOINTING Structure check_mlperf",
    ".races": "InjectedDeadline",
}


def imported_parts(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape this check"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for top, *rest in (name.split(".") for name in names):
            if top == "pytest_hpcinvariants":
                yield rest[0]
            elif top in ("pytest", "_pytest"):
                yield "pytest"


def test_the_check_sees_every_spelling():
    source = "import _pytest.runner\ndef f():\n  from pytest_hpcinvariants import mpi, races"
    assert set(imported_parts(source)) == {"pytest", "mpi", "races"}


def test_imports_only_go_down():
    upward = {}
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE)
        allowed = MAY_IMPORT[name.parts[0].removesuffix(".py")]
        if name == Path("mpi/rank_main.py"):  # a script whose job is to start pytest
            allowed = {"pytest"}
        if forbidden := set(imported_parts(path.read_text())) - allowed:
            upward[str(name)] = forbidden
    assert upward == {}


@pytest.mark.parametrize("module", PUBLIC)
def test_public_names_change_only_on_purpose(module):
    names = importlib.import_module(f"pytest_hpcinvariants{module}").__all__
    assert sorted(names) == PUBLIC[module].split()
