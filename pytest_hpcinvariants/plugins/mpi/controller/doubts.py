"""Asks the ranks, before any test runs, about what the controller's own collection left open.

Most tests that only the ranks have are found as each pool starts. That is too late for one that was
asked for by its id, for a module that the controller could not import, and for xdist, which needs
the whole list first.
"""

from __future__ import annotations

import contextlib
import sys

import pytest

from pytest_hpcinvariants.mpi.launch.errors import LaunchError, NotEnoughResources
from pytest_hpcinvariants.plugins import pytest_private
from pytest_hpcinvariants.plugins.mpi import marker
from pytest_hpcinvariants.plugins.mpi.controller import rank_collection
from pytest_hpcinvariants.plugins.mpi.controller.pool import Pool
from pytest_hpcinvariants.plugins.mpi.controller.pools import LaunchedPools, recipe_of
from pytest_hpcinvariants.plugins.mpi.controller.rank_collection import RankCollection
from pytest_hpcinvariants.plugins.mpi.test_ids import Doubts, Placeholder, is_within, key_of


def settle(
    session: pytest.Session, doubts: Doubts, pools: LaunchedPools, collection: RankCollection
) -> None:
    asked = []
    collection.reported.update(key_of(m) for m, report in doubts.modules.items() if report.failed)
    for item in _one_for_each_recipe(_tests_to_ask_for(session, doubts)):
        with contextlib.suppress(LaunchError, NotEnoughResources):  # its tests will say that
            asked.append(pool := pools.pool_like(item))
            found = collection.discover(pool, item)
            rank_collection.insert(session.items, found, first=0)
    for module, report in doubts.modules.items():
        if not any(_has_taken_over(pool, module, collection) for pool in asked):
            module.ihook.pytest_collectreport(report=report)
    _refuse_unknown_ids(session, doubts)


def _tests_to_ask_for(session: pytest.Session, doubts: Doubts) -> list[pytest.Item]:
    tests = list(doubts.unselected)
    if hasattr(session.config, "workerinput") and "mpi4py.MPI" in sys.modules:
        tests += session.items
    tests += [sibling for placeholder in doubts.ids for sibling in placeholder.siblings]
    unseen = [*doubts.modules, *(each for each in doubts.ids if not each.siblings)]
    paths = {*doubts.files, *(node.path for node in unseen)}
    for count in {n for path in paths for n in marker.counts_written_in(session.config, path)}:
        tests.append(stand_in := Placeholder.from_parent(session, name=f"n={count}"))
        stand_in.add_marker(pytest.mark.mpi(n=count, isolate=False))
    return [test for test in tests if marker.is_marked(test)]


def _one_for_each_recipe(tests: list[pytest.Item]) -> list[pytest.Item]:
    first = {}
    for test in reversed(tests):
        with contextlib.suppress(ValueError):
            first[recipe_of(test)] = test
    return list(first.values())


def _has_taken_over(pool: Pool, module: pytest.Collector, collection: RankCollection) -> bool:
    """Whether the ranks have imported the module, and will run all that they selected in it."""
    own = key_of(module)
    troubles = (trouble for each in pool.not_collected.values() for trouble in each)
    keys = (key for ready in pool.ready.values() for key in ready.keys if is_within(key, own))
    return all(trouble.key != own for trouble in troubles) and all(map(collection.is_known, keys))


def _refuse_unknown_ids(session: pytest.Session, doubts: Doubts) -> None:
    # An id that --lf remembers may have gone, and a module's own error says more than "not found".
    remembered = pytest_private.last_failed(session.config)
    keys = {key_of(item) for item in session.items}
    unknown = [
        f"not found: {each.nodeid}\n(no match, in pytest's own process or on the ranks)"
        for each in doubts.ids
        if key_of(each) not in keys
        and each.nodeid not in remembered
        and not session.testsfailed
        and not any(is_within(key, key_of(each)) for key in keys)
    ]
    if unknown:
        raise pytest.UsageError(*unknown)
