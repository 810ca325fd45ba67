"""Finds the checkpointing workloads in an archive of results.

The layout is `<division>/<submitter>/results/<system>/checkpointing/<model>/<run>/`.
"""

from __future__ import annotations

import collections
import dataclasses
import os
import re
from collections.abc import Collection
from pathlib import Path

_CHECKPOINTING = ("checkpointing", "checkpoint")
_DIVISIONS = ("closed", "open")
_METADATA = re.compile(r"checkpointing_(.*_)?metadata\.json", re.IGNORECASE)
_RESULT_FILE = re.compile(r"[^.].*_metadata\.json|summary\.json", re.IGNORECASE)
_TIMESTAMP = re.compile(r"\d{8}_\d{6}")
_CLUTTER = ("__MACOSX", "__pycache__", "lost+found")


@dataclasses.dataclass
class Workload:
    """One model on one system, with a folder for each invocation."""

    folder: Path
    name: str
    runs: list[Path]
    #: Why the folder could not be listed.
    problem: str | None = None


def find_workloads(folder: str | os.PathLike[str]) -> list[Workload]:
    """The workloads under a folder, or the one that it lies in. `ValueError` if there is none."""
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        state = "is not a folder" if root.exists() else "does not exist"
        raise ValueError(f"{root} {state}: give an unpacked archive, or a folder within one")
    enclosing = _enclosing_workload(root)
    workloads = [enclosing] if enclosing else _walk(root)
    if not workloads:
        raise ValueError(
            f"there is no checkpointing workload in {root}. Expected folders such as "
            "checkpointing/llama3-8b/20250709_152700/, each with summary.json and *_metadata.json"
        )
    uses = collections.Counter(workload.name for workload in workloads)
    for workload in workloads:
        if uses[workload.name] > 1:
            workload.name += f"@{workload.folder.relative_to(root).as_posix()}"
    return sorted(workloads, key=lambda workload: workload.name)


def _enclosing_workload(folder: Path) -> Workload | None:
    """One run cannot be judged without the others, so its folder stands for the whole workload."""
    for candidate in (folder, folder.parent):
        if _is_run(candidate, _listing(candidate)[1]):
            return _workload_at(candidate.parent)
    return None


def _walk(root: Path) -> list[Workload]:
    homes: set[Path] = set()
    models: dict[Path, list[str]] = {}
    errors: list[OSError] = []
    followed = set(root.parents)
    for name, subfolders, files in os.walk(root, onerror=errors.append, followlinks=True):
        folder = Path(name)
        if _is_run(folder, files):
            homes.add(folder.parent)
            subfolders.clear()
        elif _is_code(folder, files, root) or _leads_back(folder, followed):
            subfolders.clear()
        else:
            subfolders[:] = _without_clutter(subfolders)
            if _is_submitted_model(folder):
                models[folder] = files
    workloads = [_workload_at(home) for home in homes]
    # A model's folder with no run folders holds one run itself, or must fail rather than vanish.
    with_runs = {above for home in homes for above in (home, *home.parents)}
    for model in models.keys() - with_runs:
        is_run = any(map(_METADATA.fullmatch, models[model]))
        workloads.append(Workload(model, _name(model), [model] if is_run else []))
    for error in errors:
        folder = Path(error.filename)
        workloads.append(Workload(folder, _name(folder), [], error.strerror))
    return workloads


def _workload_at(folder: Path) -> Workload:
    subfolders = (folder / name for name in _listing(folder)[0])
    runs = [run for run in subfolders if _resembles_run(run) and not _is_alias(run)]
    return Workload(folder, _name(folder), runs)


def _listing(folder: Path) -> tuple[list[str], list[str]]:
    _, subfolders, files = next(os.walk(folder), ("", [], []))
    return _without_clutter(subfolders), files


def _without_clutter(subfolders: Collection[str]) -> list[str]:
    return sorted(name for name in subfolders if name[0] != "." and name not in _CLUTTER)


def _is_model(folder: Path) -> bool:
    return folder.parent.name.lower() in _CHECKPOINTING


def _is_submitted_model(folder: Path) -> bool:
    in_place = _is_model(folder) and folder.parts[-4:-3] == ("results",)
    return in_place and not _TIMESTAMP.match(folder.name)


def _is_run(folder: Path, files: Collection[str]) -> bool:
    if any(map(_METADATA.fullmatch, files)):
        return not _is_submitted_model(folder)
    return _is_model(folder.parent) and _resembles_run(folder)


def _resembles_run(folder: Path) -> bool:
    """Enough where a run belongs, so that one that has lost a file is not overlooked."""
    if _TIMESTAMP.match(folder.name):
        return True
    return any(map(_RESULT_FILE.fullmatch, _listing(folder)[1]))


def _is_alias(run: Path) -> bool:
    """A link such as "latest" to a run beside it is not one more run."""
    return run.is_symlink() and run.resolve().parent == run.parent.resolve()


def _is_code(folder: Path, files: Collection[str], root: Path) -> bool:
    """Submissions include the benchmark's source, whose sample results are nobody's."""
    beside_results = folder.name == "code" and (folder.parent / "results").is_dir()
    return folder != root and (beside_results or ".code-hash.json" in files)


def _leads_back(folder: Path, followed: set[Path]) -> bool:
    """True for a link to a folder above it, or to one that another link has led to."""
    if not folder.is_symlink():
        return False
    target = folder.resolve()
    if target in followed or target in folder.parents:
        return True
    followed.add(target)
    return False


def _name(folder: Path) -> str:
    """Division, submitter, system and model, as far as the path has them."""
    parts = folder.parts[1:]
    results = [index for index, part in enumerate(parts[:-1]) if part == "results"]
    if results:
        above, below = parts[: results[-1]][-2:], parts[results[-1] + 1 :]
        has_division = len(above) == 2 and above[0].lower() in _DIVISIONS
        parts = (*(above if has_division else above[-1:]), *below)
    else:
        parts = parts[-4:]
    kept = [part for part in parts[:-1] if part.lower() not in _CHECKPOINTING]
    name = "/".join([*kept, folder.name])
    # A test id travels in the environment and in XML.
    return "".join(letter if letter.isprintable() else "?" for letter in name)
