"""Names for tests that mean the same in the controller and on every rank."""

from __future__ import annotations

from itertools import takewhile

import pytest

#: Every collected test, before any was deselected.
COLLECTED = pytest.StashKey[list[pytest.Item]]()
DESELECTED = pytest.StashKey[list[pytest.Item]]()
_KEY = pytest.StashKey[str]()


def key_of(item: pytest.Item) -> str:
    """Not the node id, to which some conftests append the rank."""
    if _KEY not in item.stash:
        nodes = reversed(item.listchain())
        names = [node.name for node in takewhile(lambda n: not isinstance(n, pytest.File), nodes)]
        item.stash[_KEY] = "::".join([str(item.path), *reversed(names)])
    return item.stash[_KEY]


def catalogue(session: pytest.Session) -> dict[str, pytest.Item]:
    return {key_of(item): item for item in [*session.config.stash[COLLECTED], *session.items]}
