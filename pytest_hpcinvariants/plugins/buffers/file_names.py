"""Where a test's golden files lie, and the files that go with them.

Users commit golden files, so `golden_stem` is a format: a test must find its file for good.
Every run uses this module to look for unused files, so it imports no numpy.
"""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path

import pytest

# Not "__snapshots__": syrupy deletes the files in that folder which it does not know.
GOLDEN_FOLDER = "hpc_snapshots"
#: Results that did not match. Like the next, it lies beside the golden files' folder.
FAILURES_FOLDER = "hpc_failures"
#: The results of an update that is under way.
CANDIDATES_FOLDER = ".hpc_candidates"


def golden_stem(module: Path, test: str, name: str, place: tuple[int, int] | None) -> Path:
    """The file for one result, less its suffix. `place` is the rank count and rank, unless shared.

    The readable parts may be cut short, and may coincide. The hash is what tells files apart.
    """
    identity = json.dumps([module.name, test, name]).encode("ascii")
    parts = [slug(test), slug(name, 32), hashlib.sha256(identity).hexdigest()[:16]]
    if place is not None:
        parts.append("n{}-rank{}".format(*place))
    return folder_of(module) / ".".join(parts)


def folder_of(module: Path) -> Path:
    return module.parent / GOLDEN_FOLDER / slug(module.stem)


def id_in_module(item: pytest.Item, left_out: str | None) -> str:
    """The test's id within its file, less one parameter's id, which is that of the rank count."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    function, _, parameters = item.name.partition("[")
    ids = parameters.removesuffix("]").split("-") if parameters else []
    if left_out in ids:
        ids.remove(left_out)
    return "::".join([*classes, f"{function}[{'-'.join(ids)}]" if ids else function])


def rank_count_id(item: pytest.Item, count: int) -> str:
    """What a list of rank counts adds to the test's id, by the plugin whose marker it has."""
    if item.get_closest_marker("parallel"):
        return f"nprocs={count}"
    is_bare = any("ranks" in marker.kwargs for marker in item.iter_markers("mpi"))
    return str(count) if is_bare else f"n={count}"


def module_of(config: pytest.Config, nodeid: str) -> Path:
    """A test's file, for the process that has only its id, as xdist's controller has."""
    return config.rootpath / nodeid.partition("::")[0]


def make_untracked(folder: Path) -> None:
    """Make a folder that git does not show."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")


def shown(config: pytest.Config, path: Path) -> str:
    """A path as seen from where pytest was started, which a test may have left."""
    start = config.invocation_params.dir
    return str(path.relative_to(start) if path.is_relative_to(start) else path)


def slug(text: str, length: int = 64) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:length].strip("-") or "_"
