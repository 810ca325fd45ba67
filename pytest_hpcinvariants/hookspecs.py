"""The hooks that a conftest or another plugin may implement."""

from __future__ import annotations

import pytest

from pytest_hpcinvariants.findings import Finding


@pytest.hookspec(firstresult=True)
def pytest_hpc_launch_command(config: pytest.Config, n: int, argv: list[str]) -> list[str] | None:
    """Return the command that runs `argv` on `n` ranks, or None to leave it to others.

    In a conftest:

        def pytest_hpc_launch_command(n, argv):
            return ["flux", "run", "-n", str(n), *argv]
    """


@pytest.hookspec
def pytest_hpc_finding(item: pytest.Item, finding: Finding) -> None:
    """Called for each reported finding. Findings made on ranks arrive in the controller.

    In a conftest:

        def pytest_hpc_finding(item, finding):
            logging.warning("%s broke %s", item.nodeid, finding.rule)
    """
