"""Names for tests that mean the same in the controller and on every rank."""

from __future__ import annotations

import pytest

#: Every collected test, before any was deselected.
COLLECTED = pytest.StashKey[list[pytest.Item]]()


def key_of(item: pytest.Item) -> str:
    """Not the node id, to which some conftests append the rank."""
    names = []
    for node in reversed(item.listchain()):
        if isinstance(node, pytest.File | pytest.Session):
            break
        names.append(node.name)
    return "::".join([str(item.path), *reversed(names)])


def catalogue(session: pytest.Session) -> dict[str, pytest.Item]:
    return {key_of(item): item for item in [*session.config.stash[COLLECTED], *session.items]}
