"""Carries warnings from the ranks to the controller's summary, each once."""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_hpcinvariants.plugins.mpi.controller.attempt import Attempt


def pack_warning(warning: warnings.WarningMessage) -> list[str | int]:
    category = warning.category
    where: list[str | int] = [warning.filename, warning.lineno]
    return [str(warning.message), category.__module__, category.__qualname__, *where]


def replay_warnings(item: pytest.Item, attempt: Attempt) -> None:
    packed = (
        tuple(warning)
        for record in attempt.records.values()
        if record.done is not None
        for warning in record.done["warnings"]
    )
    for text, module, name, filename, line in dict.fromkeys(packed):
        category = _category(module, name)
        if category is None:
            category, text = Warning, f"{name}: {text}"
        message = warnings.WarningMessage(text, category, filename, line)
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "when": "runtest",
                "nodeid": item.nodeid,
                "location": None,
            }
        )


def _category(module: str, name: str) -> type[Warning] | None:
    # Importing a module just for its warning class could start MPI in this process.
    category = getattr(sys.modules.get(module), name, None)
    return category if isinstance(category, type) and issubclass(category, Warning) else None
