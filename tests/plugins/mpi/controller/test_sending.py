"""Ranks begin tests early, but never one that the run would not have reached."""

import pytest

SUITE = """
    import pathlib, pytest

    @pytest.mark.mpi(n=2)
    @pytest.mark.parametrize("i", range(200))
    def test_it(comm, i):
        pathlib.Path(f"ran{{i}}").touch()
        if i == 50 and comm.rank: {fault}
"""


@pytest.mark.parametrize("fault", ["assert False", "comm.send(1, dest=0)"])
def test_exit_first_stops_the_ranks_in_time(make_project, fault):
    session = make_project({"test_it.py": SUITE.format(fault=fault)}).run("-x")
    assert "1 failed, 50 passed" in session.output
    assert len(list(session.folder.glob("ran*"))) == 51


def test_a_death_is_charged_to_the_test_that_was_running(make_project):
    session = make_project({"test_it.py": SUITE.format(fault="comm.Abort(1)")}).run()
    assert [name for name, outcome in session.outcomes.items() if outcome != "passed"] == [
        "test_it[50]"
    ]
    assert len(session.cases) == 200


def test_a_plugin_that_stops_the_run_hears_of_no_later_test(make_project):
    conftest = """
        import pytest
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_protocol(item):
            if item.name == "test_it[20]": item.session.shouldstop = "enough"
            return (yield)
    """
    files = {"test_it.py": SUITE.format(fault="pass"), "conftest.py": conftest}
    session = make_project(files).run()
    assert list(session.outcomes.values()) == ["passed"] * 21
    assert not (session.folder / "ran100").exists()
