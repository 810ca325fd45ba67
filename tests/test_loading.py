import pytest

PROBE = """
    import os, sys, time

    def test_it(pytestconfig):
        assert pytestconfig.getoption("hpc_ignore") == []
        assert not {"numpy", "simpy", "mpi4py", "asyncio"} & set(sys.modules)
        assert {f.__module__ for f in (os._exit, time.sleep, time.monotonic)} == {"posix", "time"}
"""


@pytest.mark.parametrize(
    "flags", [["-p", "hpcinvariants"], ["-p", "pytest_hpcinvariants"]], ids=str
)
def test_with_autoload_off_it_loads_by_flag_and_is_free_when_unused(pytester, monkeypatch, flags):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(PROBE)
    # From Python 3.14, pdb imports asyncio.
    result = pytester.runpytest_subprocess(*flags, "-pno:debugging", "-W", "error", timeout=120)
    result.assert_outcomes(passed=1)
    result.stdout.no_re_match_line("(-+ )?hpcinvariants[: ]")


@pytest.mark.parametrize("flags", [[], ["-p", "hpcinvariants"]], ids=str)
def test_with_autoload_on_it_loads_once(pytester, flags):
    pytester.makepyfile("import pytest\n@pytest.mark.mpi(n=1)\ndef test_it(comm): pass")
    pytester.runpytest_subprocess(*flags, timeout=120).assert_outcomes(passed=1)


def test_a_conftest_can_load_it(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeconftest('pytest_plugins = ["pytest_hpcinvariants"]')
    pytester.makepyfile("import pytest\n@pytest.mark.mpi(n=1)\ndef test_it(comm): pass")
    pytester.runpytest_subprocess(timeout=120).assert_outcomes(passed=1)
