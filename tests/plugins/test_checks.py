import re

import pytest

CONFTEST = """
import pytest
from pytest_hpcinvariants import Finding, Report
from pytest_hpcinvariants.plugins.checks import checks_for

@pytest.fixture
def ends_with(request):
    def add(severity="error", **options):
        finding = Finding("padding", "slot 7 changed", severity)
        checks_for(request.node).at_end(lambda: Report([finding]), **options)
        checks_for(request.node).count("slots checked", 8)
    return add

def pytest_hpc_finding(item, finding):
    print(f"hook saw {finding.rule} in {item.name}")
"""
BROKEN = "def test_it(ends_with): ends_with()"


@pytest.fixture(autouse=True)
def conftest(pytester):
    pytester.makeconftest(CONFTEST)


def test_an_end_check_fails_the_test_and_reaches_hook_summary_and_junit(run, pytester):
    result = run(BROKEN, "--junitxml=out.xml")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "*hook saw padding in test_it",
            "[[]padding] slot 7 changed",
            "slots checked: 8",
            "findings: 1 [[]padding]",
            "FAILED test_it.py::test_it - [[]padding] slot 7 changed",
        ]
    )
    result.stdout.no_fnmatch_line("*checks.py*")
    assert '<property name="hpc_finding"' in (pytester.path / "out.xml").read_text()


def test_xfail_warnings_ignores_and_failed_bodies(run):
    result = run("""
        import pytest
        from pytest_hpcinvariants import Finding, Report

        @pytest.mark.xfail(strict=True)
        def test_xfail(ends_with): ends_with()

        def test_warns(ends_with): ends_with("warning")

        @pytest.mark.hpc_ignore("padding")
        def test_ignored(ends_with):
            ends_with()
            Report([Finding("padding", "now")]).raise_for_errors()

        def test_explained(ends_with):
            ends_with(even_after_failure=True)
            Report([Finding("write-id", "went back")]).raise_for_errors()
    """)
    result.assert_outcomes(passed=2, xfailed=1, failed=1, warnings=1)
    result.stdout.fnmatch_lines(["E *write-id] went back", "*Captured findings*", "*slot 7*"])
    result.stdout.no_fnmatch_line("*findings.py*")
    result.stdout.fnmatch_lines(["FAILED *::test_explained - [[]write-id] went back"])


def test_a_rule_is_ignored_for_the_run(run):
    run(BROKEN, "--hpc-ignore=my-own-rule,padding").assert_outcomes(passed=1)
    run(BROKEN, "-o", "hpc_ignore=padding").assert_outcomes(passed=1)


def test_a_misspelt_rule_is_refused(run):
    result = run(BROKEN, "--hpc-ignore=paddin")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*no rule 'paddin' (did you mean 'padding'?)"])


@pytest.mark.parametrize("style", ["auto", "short", "line"])
def test_failures_that_are_not_ours_look_as_they_do_without_us(run, pytester, style):
    pytester.makeconftest("""
        import pytest

        @pytest.fixture
        def broken():
            try: {}["key"]
            except KeyError as error: raise OSError("in a conftest") from error
    """)
    pytester.makepyfile("""
        import unittest, pytest

        def test_fixture(broken): pass
        def test_missing(no_such_fixture): pass
        def test_plain(): assert 1 == 2
        def test_untraced(): pytest.fail("no traceback", pytrace=False)
        def test_generator(request): request.addfinalizer(int.__new__)

        class Case(unittest.TestCase):
            def test_case(self): self.assertEqual(1, 2)
    """)

    def failures(plugin):
        text = run(None, "-q", f"--tb={style}", plugin=plugin).stdout.str()
        return re.sub(r"0x\w+|available fixtures.*|in \d+\.\d+s.*", "", text)

    assert failures(plugin=True) == failures(plugin=False)


def test_a_warning_made_an_error_fails_alone_but_hides_no_error(run):
    source = """
        def test_alone(ends_with): ends_with("warning")
        def test_both(ends_with): ends_with("warning"); ends_with("error")
    """
    result = run(source, "-W", "error")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["findings: 3 [[]padding]"])


def test_a_marker_that_a_fixture_adds_too_late_is_refused(run):
    result = run("""
        import pytest

        @pytest.fixture(params=["mpi", "deadline_race"])
        def marks(request): request.applymarker(request.param)

        def test_it(marks): pass
    """)
    result.assert_outcomes(failed=1, errors=1)
    for name in ("mpi", "deadline_race"):
        result.stdout.fnmatch_lines([f"*the {name} marker was added during set-up, too late*"])


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="typed TOML came with pytest 9")
def test_a_number_in_typed_toml_names_the_remedy(run, pytester):
    pytester.makepyprojecttoml("[tool.pytest]\nhpc_timeout = 60")
    run(None).stderr.fnmatch_lines(["ERROR: *hpc_timeout*Put the value in quotes."])


def test_a_finding_in_teardown_is_a_property_too(make_project):
    source = """
        import pytest
        from pytest_hpcinvariants import Finding, Report

        def test_it(request):
            request.addfinalizer(Report([Finding("mass-lost", "late")]).raise_for_errors)
    """
    session = make_project({"test_it.py": source}).run()
    assert session["test_it"].properties == [("hpc_finding", "[mass-lost] late")]
