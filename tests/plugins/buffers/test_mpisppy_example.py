import importlib.util
import re
import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "buffers" / "test_mpisppy_fields.py"


@pytest.mark.skipif(not importlib.util.find_spec("mpisppy"), reason="needs mpi-sppy")
def test_the_stray_put_gives_the_right_finding_and_no_other(outcomes, pytester):
    shutil.copy(EXAMPLE, pytester.path)
    healthy, stray = outcomes(None, "--runxfail").values()
    assert (healthy.kind, stray.kind) == ("passed", "failure")
    findings = set(re.findall(r"\[[a-z-]+\] [A-Z_]+ \(.*?\)", stray.text))
    assert findings == {"[one-of] SHUTDOWN (in the window)", "[one-of] SHUTDOWN (from 0)"}
