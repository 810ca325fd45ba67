import pytest

pytest_plugins = ["pytester"]

RUN_TIMEOUT = 120


@pytest.fixture
def run(pytester, monkeypatch):
    """Run a real pytest in its own process: `run(source, *arguments)`.

    Only our plugin is loaded, which is quick; ask for others with `-p`.
    With `source=None` it runs the files that the test has already made.
    """
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("COLUMNS", "120")

    def run(source, *arguments):
        if source is not None:
            pytester.makepyfile(test_it=source)
        return pytester.runpytest_subprocess("-p", "hpcinvariants", *arguments, timeout=RUN_TIMEOUT)

    return run
