"""Rules on how a benchmark was invoked, checked before, during and after the run."""

from pytest_hpcinvariants.phases.mlperf import MLPERF_CHECKPOINTING, check_mlperf
from pytest_hpcinvariants.phases.structure import Invocation, Structure

__all__ = ["MLPERF_CHECKPOINTING", "Invocation", "Structure", "check_mlperf"]
