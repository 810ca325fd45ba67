"""The deadline_race marker beside frontrun, on the example's mailbox.

    pip install frontrun && python benchmarks/races_speed.py

Each measurement runs in a process of its own, and times the search alone: for us the whole
call of the test, with a fixture built for each schedule, and for frontrun `explore()`.
"""

import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "races"
REPEATS = 3
REPLIES = {0: "from 1", 1: "from 0"}
TEST = f"""
import group_mailbox, pytest
from test_mailbox_race import run_ranks, swap

@pytest.fixture
def mailbox():
    return group_mailbox.MAILBOX(2, swap)

@pytest.mark.deadline_race
def test_it(mailbox):
    assert run_ranks(mailbox) == {REPLIES}
"""


def ours(mailbox):
    import pytest

    result = {}

    class Listener:
        def pytest_runtest_logreport(self, report):
            if report.when == "call":
                schedules = report.hpcinvariants["counts"]["schedules explored"]
                result.update(seconds=report.duration, schedules=schedules, found=report.failed)

    with tempfile.TemporaryDirectory() as folder:
        test = Path(folder, "test_speed.py")
        test.write_text(TEST.replace("MAILBOX", mailbox))
        pytest.main([str(test), "-p", "hpcinvariants", "--tb=no"], plugins=[Listener()])
    return result


def theirs(mailbox):
    import frontrun
    import group_mailbox
    from test_mailbox_race import swap

    runs = []

    def setup():
        runs.append(None)
        return getattr(group_mailbox, mailbox)(2, swap), {}

    def rank(number):
        def submit(state):
            box, results = state
            try:
                results[number] = box.submit(number, f"from {number}")
            except TimeoutError:
                results[number] = None

        return submit

    start = time.perf_counter()
    try:
        found = not frontrun.explore(
            setup=setup,
            workers=[rank(0), rank(1)],
            invariant=lambda state: None in state[1].values() or state[1] == REPLIES,
            clock="explored",
            max_executions=60,
            reproduce_on_failure=0,
        ).property_holds
    except KeyError:
        found = True
    return {"seconds": time.perf_counter() - start, "schedules": len(runs), "found": found}


def best(tool, mailbox):
    env = {**os.environ, "PYTHONPATH": str(EXAMPLES), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, __file__, tool, mailbox]
    if tool == "theirs":  # frontrun works only under its own launcher.
        command.insert(0, Path(sysconfig.get_path("scripts"), "frontrun"))
    runs = [
        subprocess.run(command, env=env, capture_output=True, check=True, timeout=300).stdout
        for _ in range(REPEATS)
    ]
    return min((json.loads(run.splitlines()[-1]) for run in runs), key=lambda r: r["seconds"])


def main():
    if importlib.util.find_spec("frontrun") is None:
        sys.exit("This benchmark needs its peer: pip install frontrun")
    results = {}
    for mailbox in ("Mailbox", "RepairedMailbox"):
        for tool, name in (("ours", "deadline_race"), ("theirs", "frontrun")):
            run = results[mailbox, tool] = best(tool, mailbox)
            run["rate"] = run["schedules"] / run["seconds"]
            print(
                f"{mailbox:16} {name:14} {'bug found' if run['found'] else 'no finding':11}"
                f"{run['schedules']:5} schedules in {run['seconds']:6.3f} s, {run['rate']:6.0f}/s"
            )
    share = results["Mailbox", "ours"]["seconds"] / results["Mailbox", "theirs"]["seconds"]
    rate = results["RepairedMailbox", "ours"]["rate"] / results["RepairedMailbox", "theirs"]["rate"]
    print(f"time to the bug:    {share:.3f} of frontrun's")
    print(f"schedules a second: {rate:.0f} times frontrun's")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps({"ours": ours, "theirs": theirs}[sys.argv[1]](sys.argv[2])))
    else:
        main()
