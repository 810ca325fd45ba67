"""Errors that belong to no one test, such as a pool that crashes at exit.

Each is reported under a name of its own when the tests are over, so that it reaches the exit code
and the JUnit file.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import pytest

from pytest_hpcinvariants.plugins.mpi.controller.pool import Pool
from pytest_hpcinvariants.plugins.mpi.controller.run_again import RUN_AGAIN
from pytest_hpcinvariants.plugins.payload import Payload
from pytest_hpcinvariants.wording import plural

_MAX_TESTS_NAMED = 10
HOW_TO_FIND_THE_CAUSE = (
    "--hpc-bisect finds the test that is to blame, and --hpc-isolate gives each its own ranks."
)


@dataclasses.dataclass
class Problem:
    name: str
    message: str
    #: The ids of the tests that may have caused it, which `--lf` runs again.
    suspects: Sequence[str] = ()


def list_tests(tests: Sequence[pytest.Item], most: int = _MAX_TESTS_NAMED) -> str:
    which = f"the last {most} were" if tests[most:] else "namely"
    lines = "".join(f"\n  {test.nodeid}" for test in tests[-most:])
    return f"{plural(len(tests), 'test')}, {which}:{lines}"


def pool_problem(
    pool: Pool, what: str, trouble: str, advice: str = HOW_TO_FIND_THE_CAUSE
) -> Problem:
    name = f"pool of {plural(pool.job.size, 'rank')}"
    history = f"It had run {list_tests(pool.tests)}\n{advice}" if pool.tests else "It ran no test."
    return Problem(
        name, f"The {name} {what}: {trouble}\n\n{history}", [t.nodeid for t in pool.tests]
    )


def report_problems(session: pytest.Session, problems: list[Problem]) -> None:
    hooks = session.config.hook
    session.testscollected += len({problem.name for problem in problems})
    for problem in problems:
        payload = Payload(for_run={RUN_AGAIN: [[problem.name, list(problem.suspects)]]})
        if hasattr(session.config, "workerinput"):
            # xdist passes on test reports only for the tests that it scheduled.
            error = pytest.CollectReport(problem.name, "failed", problem.message, [])
            payload.attach_to(error)
            hooks.pytest_collectreport(report=error)
            continue
        location = (problem.name.partition("::")[0], None, problem.name)
        report = pytest.TestReport(
            problem.name, location, {}, "failed", problem.message, "teardown"
        )
        payload.attach_to(report)
        hooks.pytest_runtest_logstart(nodeid=problem.name, location=location)
        hooks.pytest_runtest_logreport(report=report)
        hooks.pytest_runtest_logfinish(nodeid=problem.name, location=location)
