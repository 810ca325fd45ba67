"""Rule 4.7.1 of MLPerf Storage: how a checkpointing result must have been invoked."""

from pytest_hpcinvariants.phases.mlperf.archive import Workload, find_workloads
from pytest_hpcinvariants.phases.mlperf.rule import (
    MLPERF_CHECKPOINTING,
    check_mlperf,
    check_workload,
)

__all__ = ["MLPERF_CHECKPOINTING", "Workload", "check_mlperf", "check_workload", "find_workloads"]
