import pytest

STORES = "def test_{}(buffers): {}; buffers.assert_stored(1, 'u')\n"


def module(**tests):
    return "import pytest\n" + "".join(STORES.format(*test) for test in tests.items())


@pytest.fixture(scope="module")
def project(make_project):
    one = module(a="pass")
    files = {"test_it.py": module(a="pass", old="pass", o="pass", fails="pass")}
    project = make_project({**files, "test_gone.py": one, "test_idle.py": one})
    project.run("--hpc-update-snapshots")
    (project.folder / "test_gone.py").unlink()
    return project.write(
        {
            "test_it.py": module(a="pass", o="pytest.skip()", fails="assert False"),
            "test_idle.py": f"import pytest\npytest.importorskip('no_such_solver')\n{one}",
        }
    )


def listed(session):
    lines = session.output.partition("golden files that no test used")[2].splitlines()
    return [line.split(".")[0] for line in lines if line.startswith("hpc_snapshots/")]


@pytest.mark.parametrize("arguments", [[], ["-p", "xdist", "-n", "1", "--hpc-update-snapshots"]])
def test_a_full_run_lists_what_no_test_could_have_used_and_deletes_nothing(project, arguments):
    unused = ["hpc_snapshots/test_gone/test_a", "hpc_snapshots/test_it/test_old"]
    assert listed(project.run(*arguments)) == unused
    assert len(list(project.folder.glob("hpc_snapshots/*/*"))) == 6


@pytest.mark.parametrize(
    "arguments",
    [["-k", "test_a"], ["test_it.py::test_a"], ["-p", "xdist", "-n", "1", "-k", "fails"]],
)
def test_a_run_of_some_tests_lists_nothing(project, arguments):
    assert listed(project.run(*arguments)) == []
