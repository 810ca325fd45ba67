import numpy as np
import pytest


@pytest.fixture
def rules():
    """The rule ids of a report or an `InvariantError`."""
    return lambda report: [finding.rule for finding in report.findings]


@pytest.fixture
def rows():
    """Transfers as a list of (start, end, nbytes)."""
    return lambda t: [tuple(row) for row in np.column_stack([t.start, t.end, t.nbytes]).tolist()]
