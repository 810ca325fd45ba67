import pytest

from pytest_hpcinvariants.plugins.mpi.controller.attempt import Attempt, Record
from pytest_hpcinvariants.plugins.mpi.controller.merging import Merger
from pytest_hpcinvariants.plugins.mpi.protocol import PhaseReport, Trouble


@pytest.mark.parametrize("distinct_lines", [1, 1000])
def test_a_report_of_64_ranks_is_about_as_short_as_one_of_4(request, monkeypatch, distinct_lines):
    def failure(rank):
        text, signature = f"traceback\nof rank {rank}", str(rank % distinct_lines)
        trouble = Trouble(text, f"assert {rank} == 99", signature)
        output = [("Captured stdout call", f"hello from {rank}")]
        return PhaseReport("call", 0, 0, "failed", trouble, output)

    def lines_for(size):
        records = {rank: Record([failure(rank)]) for rank in range(size)}
        with monkeypatch.context() as patch:
            patch.setattr(request.config.option, "verbose", 0)
            report = Merger(Attempt(request.node, records)).reports()[1]
        return len(report.longreprtext.splitlines()) + len(report.sections)

    assert lines_for(64) <= lines_for(4) + 3
