"""What `mpiexec(argv, sanitize=True)` does before and after it runs the program."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_hpcinvariants.findings import Report
from pytest_hpcinvariants.mpi.launch.program import CompletedProgram
from pytest_hpcinvariants.native_build import BuildError
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.options import misuse
from pytest_hpcinvariants.sanitizer.native import library, preloading


def sanitized_command(item: pytest.Item, argv: Sequence[str]) -> list[str]:
    """What a rank runs in place of `argv`."""
    try:
        return preloading.command(_library(item.config), argv)
    except BuildError as error:
        misuse(item, f"the sanitizer cannot check {argv[0]}: {error}")


def judged(item: pytest.Item, completed: CompletedProgram) -> CompletedProgram:
    """Raise for the findings, or else give the program's own output."""
    reports, checks = preloading.ProgramReports.read(completed.stderr), checks_for(item)
    findings, blind_spots = reports.judge()
    for label, count in reports.counts().items():
        checks.count(label, count)
    for line in blind_spots:
        checks.note(line)
    checks.enforce(Report(findings))
    return dataclasses.replace(completed, stderr=reports.stderr)


@functools.cache
def _library(config: pytest.Config) -> Path:
    spare_folder = tempfile.TemporaryDirectory()
    config.add_cleanup(spare_folder.cleanup)
    return library.build(Path(spare_folder.name))
