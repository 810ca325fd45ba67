from xml.etree import ElementTree

import pytest


@pytest.fixture
def option(archive, pytester):
    archive.split(archive.folder("fast"), gap=19.078)
    archive.split(archive.folder("slow", "Zenith"), gap=54.914)
    archive.run(archive.folder("roomy"), 10, 10, summary={"host_memory_GB": [2048]})
    _, read = archive.split(archive.folder("damaged"))
    (read / "summary.json").write_text("{")
    pytester.makepyfile(test_mine="def test_mine(): pass")
    return f"--hpc-mlperf={archive.root}"


def test_each_workload_is_a_test_with_its_findings(run, option, pytester):
    pytester.makeconftest("def pytest_hpc_finding(finding): print('hook saw', finding.rule)")
    result = run(None, option, "-v", "-rP", "--junitxml=out.xml")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.assert_outcomes(passed=2, failed=2, warnings=1)
    result.stdout.fnmatch_lines(
        [
            "mlperf::closed/Acme/fast/llama3-8b PASSED*",
            "*hook saw phase-gap",
            "[[]nothing-checked] 20250710_120200/summary.json is truncated or not JSON*",
            "[[]phase-gap] invocation 2 started 54.914 s after*",
            "  at */closed/Zenith/results/slow/checkpointing/llama3-8b",
            "mlperf::closed/Acme/roomy/llama3-8b",
            "*InvariantWarning: [[]page-cache] a single invocation wrote*",
            "The gap of 19.078 s was measured by summary.json:",
            "workloads checked: 4",
            "gaps measured by summary.json: 2",
        ]
    )
    result.stdout.no_fnmatch_line("*pytest_hpcinvariants/*")
    cases = {case.get("name"): case for case in ElementTree.parse("out.xml").iter("testcase")}
    slow = cases["closed/Zenith/slow/llama3-8b"]
    assert "[phase-gap]" in slow.find("failure").get("message")
    properties = {each.get("name"): each.get("value") for each in slow.iter("property")}
    assert (properties["hpc_gap"], properties["hpc_gap_source"]) == ("54.914", "summary.json")


def test_selection_ignoring_and_named_paths_work(run, option):
    result = run(None, option, "test_mine.py", "-k", "Zenith or mine", "--hpc-ignore=phase-gap")
    assert result.ret == pytest.ExitCode.OK
    result.assert_outcomes(passed=2, deselected=3)


def test_workloads_are_shared_among_xdist_workers(run, option):
    run(None, option, "-p", "xdist.plugin", "-n", "2").assert_outcomes(passed=2, failed=2)


def test_the_ini_twin_adds_to_the_default_paths(run, archive, option, pytester):
    pytester.makeini(f"[pytest]\nhpc_mlperf = {archive.root}")
    run(None).assert_outcomes(passed=3, failed=2)
    run(None, "test_mine.py").assert_outcomes(passed=1)


@pytest.mark.parametrize(("folder", "message"), [(".", "no checkpointing workload"), ("", "give")])
def test_a_folder_with_no_workload_is_a_usage_error(run, folder, message):
    result = run(None, f"--hpc-mlperf={folder}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: --hpc-mlperf: *{message}*"])
