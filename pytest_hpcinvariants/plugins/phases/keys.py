"""What the phases plugin keeps in pytest's stashes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_hpcinvariants.phases.recording import Stopwatch

#: On a marked test, from its set-up until its invocations have been checked.
STOPWATCH: pytest.StashKey[Stopwatch] = pytest.StashKey()
