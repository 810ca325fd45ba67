import collections
import xml.etree.ElementTree as ET

import pytest

Outcome = collections.namedtuple("Outcome", "kind text")


@pytest.fixture
def outcomes(run, pytester):
    """Like `run`, but gives each inner test's outcome by name, so that one run can hold many."""

    def outcomes(source, *arguments):
        run(source, "--junitxml=outcomes.xml", *arguments)
        found = {}
        for case in ET.parse(pytester.path / "outcomes.xml").iter("testcase"):
            ends = [end for end in case if end.tag in ("failure", "error", "skipped")]
            kind = "+".join(end.tag for end in ends) or "passed"
            found[case.get("name")] = Outcome(kind, "\n".join(end.text or "" for end in ends))
        return found

    return outcomes
