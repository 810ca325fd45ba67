import faulthandler
import signal
import time

import pytest

from pytest_hpcinvariants.races.runtime import watchdog


@pytest.mark.parametrize("number", [signal.SIGURG, watchdog._SIGNAL, signal.SIGINT])
def test_a_handler_that_c_code_installed_outlives_a_search(explore, subjects, tmp_path, number):
    with (tmp_path / "stacks").open("w+") as file:
        faulthandler.register(number, file)
        try:
            assert explore(lambda: subjects.call(time.sleep, 1)).rule is None
            signal.raise_signal(number)
        finally:
            faulthandler.unregister(number)
    assert "test_a_handler_that_c_code" in (tmp_path / "stacks").read_text()
