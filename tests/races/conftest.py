import importlib
import threading
from pathlib import Path

import pytest

from pytest_hpcinvariants.races.explorer import Explorer, RaceSettings


@pytest.fixture
def explore():
    """`explore(test, **keywords)` searches in this process, and gives the outcome.

    Files named test_* are test code. The outcome gains `rule` and `message`, None on a pass.
    """

    def explore(test, replay=None, **keywords):
        threads = set(threading.enumerate())
        explorer = Explorer(
            [test], lambda f: Path(f).name.startswith("test_"), RaceSettings(**keywords)
        )
        if replay is None:
            explorer.search()
        else:
            explorer.replay(replay)
        outcome = explorer.outcome
        outcome.rule = outcome.failure and outcome.failure.finding.rule
        outcome.message = outcome.failure and outcome.failure.finding.message
        outcome.leftovers = set(threading.enumerate()) - threads
        assert not outcome.leftovers or "left behind" in outcome.message
        return outcome

    return explore


@pytest.fixture
def subjects(monkeypatch):
    """Code under test, whose waits are raced."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("race_subjects")
