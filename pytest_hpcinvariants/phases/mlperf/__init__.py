"""Checks an archive of MLPerf Storage results against rule 4.7.1, on checkpointing.

`archive` finds the workloads, `runs` reads each invocation's files, and `rule` judges them.
"""

from pytest_hpcinvariants.phases.mlperf.archive import Workload, find_workloads
from pytest_hpcinvariants.phases.mlperf.rule import (
    MLPERF_CHECKPOINTING,
    check_mlperf,
    check_workload,
)

__all__ = ["MLPERF_CHECKPOINTING", "Workload", "check_mlperf", "check_workload", "find_workloads"]
