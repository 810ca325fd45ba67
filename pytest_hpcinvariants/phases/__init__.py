"""Checks that a benchmark was invoked in an allowed way: before, during and after the run.

`structure` states the allowed sequences of invocations and checks a run against them. `recording`
times invocations as they happen, `page_cache` shows whether a flush between two of them worked,
and `mlperf` applies all this to published results.
"""

from pytest_hpcinvariants.phases.mlperf import MLPERF_CHECKPOINTING, check_mlperf
from pytest_hpcinvariants.phases.structure import Invocation, Structure

__all__ = ["MLPERF_CHECKPOINTING", "Invocation", "Structure", "check_mlperf"]
