"""The corpus: small programs, each run under a sanitizer of its own on a warm pool.

A test that takes `bug` runs twice. With `bug=True` it must give the finding that its `finds`
marker names, and with `bug=False` nothing at all. Any other test must give nothing.
"""

import inspect

import pytest

from pytest_hpcinvariants import InvariantError

# When one rank is stopped in mid-program, these may follow.
AFTERMATH = {"deadlock", "request-leak", "unreceived-message", "handle-leak"}


def pytest_configure(config):
    config.addinivalue_line("markers", "finds(rule, *texts): what the buggy program must give")


@pytest.fixture(params=[True, False], ids=["buggy", "correct"])
def bug(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    from mpi4py import MPI

    arguments = {
        name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters
    }
    raised, at_end = sanitized(pyfuncitem.obj, arguments)
    everyones = MPI.COMM_WORLD.allgather((raised, at_end))

    from pytest_hpcinvariants.sanitizer.rules.leftovers import left_behind

    raised = [finding for findings, _ in everyones for finding in findings]
    findings = raised + left_behind(each for _, leftovers in everyones for each in leftovers)
    if not arguments.get("bug"):
        assert not findings, "\n\n".join(map(str, findings))
        return True
    rule, *texts = pyfuncitem.get_closest_marker("finds").args
    shown = "\n\n".join(str(finding) for finding in findings if finding.rule == rule)
    print(shown)
    rules = {finding.rule for finding in findings}
    assert rule in rules
    assert rules <= {rule, *(AFTERMATH if raised else ())}
    assert pyfuncitem.path.name in shown
    for text in texts:
        assert text in shown
    return True


def sanitized(program, arguments):
    from pytest_hpcinvariants.sanitizer import end_of_test as ending
    from pytest_hpcinvariants.sanitizer import listening as interception

    session, raised = interception.start(), []
    try:
        # What a buggy program leaves behind stays on a communicator of its own.
        session.owner = program
        comm = arguments["comm"].Dup()
        session.owner = None
        try:
            program(**{**arguments, "comm": comm})
        except InvariantError as error:
            raised = error.findings
        end = ending.end(session, [program])
    finally:
        interception.stop()
    if not arguments.get("bug"):
        comm.Free()
        assert not end.is_dirty
    return [*raised, *end.findings], end.leftovers
