"""The `mpi` marker: its options and fixtures, and which part this process plays.

controller   the pytest that the user started; it sends marked tests to pools of ranks
rank         a member of such a pool
in place     one of the processes of `mpiexec -n 4 pytest`
"""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence

import pytest

from pytest_hpcinvariants.mpi.launch.placement import RANK_VARIABLE
from pytest_hpcinvariants.plugins.mpi import compat, fixtures, marker, parameters, settings
from pytest_hpcinvariants.plugins.mpi.test_ids import COLLECTED, DESELECTED
from pytest_hpcinvariants.plugins.options import misuse, refuse_late_marker
from pytest_hpcinvariants.plugins.ranks import WORLD

_ROLE = "hpcinvariants-role"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    for module in (fixtures, compat):
        pluginmanager.register(module)
    settings.add_options(parser)
    compat.add_options(parser)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    # Removed, so that a pytest which a test starts is not taken for this rank.
    if descriptors := os.environ.pop(RANK_VARIABLE, None):
        from pytest_hpcinvariants.plugins.mpi.rank.plugin import PoolRank

        early_config.pluginmanager.register(PoolRank(early_config, descriptors), _ROLE)
    yield
    compat.accept_old_options(parser, args)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.HELP)
    compat.register_markers(config)
    is_free = not config.pluginmanager.has_plugin(_ROLE) and not hasattr(config, "workerinput")
    if settings.read(config).in_place and is_free:
        from pytest_hpcinvariants.plugins.mpi.in_place.plugin import InPlace

        config.pluginmanager.register(InPlace(config), _ROLE)


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker.is_marked(metafunc.definition):
        parameters.order_sets(metafunc.definition)
        marker.parametrize(metafunc)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if isinstance(collector, pytest.Class) and report.passed:
        report.result = marker.expand_test_cases(collector, report.result)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    config.stash[COLLECTED] = list(items)
    yield
    compat.select(config, items)


def pytest_deselected(items: Sequence[pytest.Item]) -> None:
    for item in items:
        if isinstance(item, pytest.Item):  # some plugins pass stand-ins
            item.config.stash.setdefault(DESELECTED, []).append(item)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    plugins = session.config.pluginmanager
    if not plugins.has_plugin(_ROLE) and any(map(marker.is_marked, session.items)):
        from pytest_hpcinvariants.plugins.mpi.controller.plugin import Controller
        from pytest_hpcinvariants.plugins.mpi.controller.pools import LaunchedPools

        plugins.register(Controller(session, LaunchedPools(session)), _ROLE)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if WORLD not in item.config.stash and marker.is_marked(item):
        misuse(
            item,
            "this test needs MPI ranks, but another plugin ran it in pytest's own process, or "
            "marked it too late. Turn that plugin off with `-p no:NAME`, or mark the test "
            "during collection.",
        )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if WORLD not in item.config.stash and marker.is_marked(item):
        refuse_late_marker(item, "mpi")


@pytest.hookimpl(trylast=True)
def pytest_hpc_launch_command(config: pytest.Config, n: int, argv: list[str]) -> list[str]:
    from pytest_hpcinvariants.plugins.mpi.controller.launching import site_of

    return site_of(config).default_command(n, argv)
