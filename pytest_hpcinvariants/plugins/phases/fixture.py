"""What the `phases` marker and fixture do in a test that uses them."""

from __future__ import annotations

import contextlib
import os
import time

import pytest

from pytest_hpcinvariants.findings import Report
from pytest_hpcinvariants.phases import Structure, page_cache
from pytest_hpcinvariants.phases.recording import Recorder, Recording, check_recordings
from pytest_hpcinvariants.plugins.checks import checks_for
from pytest_hpcinvariants.plugins.mpi.marker import is_marked
from pytest_hpcinvariants.plugins.options import marker_arguments, misuse
from pytest_hpcinvariants.units import Quantity

_RECORDER = pytest.StashKey[Recorder]()


class Phases:
    """The `phases` fixture."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item

    def invocation(self, /, **counts: int) -> contextlib.AbstractContextManager[None]:
        """Time a `with` block as one invocation, such as `invocation(write=10, read=0)`."""
        if _RECORDER not in self._item.stash:
            misuse(
                self._item,
                "nothing would check phases.invocation: mark the test with "
                "@pytest.mark.phases(structure), and time invocations before its body ends",
            )
        return self._item.stash[_RECORDER].invocation(counts)

    def evict(self, path: str | os.PathLike[str]) -> None:
        """Write back a file, or all files under a folder, and drop them from the page cache."""
        checks_for(self._item).enforce(page_cache.evict(path))

    def assert_cold(self, path: str | os.PathLike[str], at_most: Quantity = 0) -> None:
        """Fail if the page cache holds more than `at_most` of a file or a folder's files."""
        checks_for(self._item).count("paths checked for cached pages")
        checks_for(self._item).enforce(page_cache.check_cold(path, at_most))


def start_recording(item: pytest.Item) -> None:
    _structure(item)  # a bad marker should fail before the benchmark runs, not after
    # `mpiexec pytest` runs an unmarked test on every rank too, but as separate runs.
    together = is_marked(item)
    # Monotonic clocks of different hosts have nothing in common.
    recorder = Recorder(time.time if together else time.monotonic)
    item.stash[_RECORDER] = recorder

    def check() -> Report:
        del item.stash[_RECORDER]
        if together:
            return checks_for(item).across_ranks("phases", recorder.recording())
        return judge(item, {0: recorder.recording()})

    checks_for(item).at_end(check)


def judge(item: pytest.Item, by_rank: dict[int, Recording]) -> Report:
    timed = max(len(recording["finished"]) for recording in by_rank.values())
    checks_for(item).count("invocations checked", timed)
    return check_recordings(_structure(item), by_rank)


def _structure(item: pytest.Item) -> Structure:
    structure = (marker_arguments(item, "phases", ["structure"]) or {}).get("structure")
    if not isinstance(structure, Structure):
        misuse(
            item,
            "the phases marker takes a Structure from pytest_hpcinvariants.phases, as in "
            f'phases(Structure([{{"write": 10}}, {{"read": 10}}])), but got {structure!r}',
        )
    return structure
