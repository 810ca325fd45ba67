"""A driver that splits a run wrongly, caught before hours of benchmarking, and its repair."""

import pytest

from pytest_hpcinvariants.phases import MLPERF_CHECKPOINTING


def plan_in_halves():
    # The bug: each half reads what it has just written, with no chance to flush the cache.
    return [{"write": 5, "read": 5}, {"write": 5, "read": 5}]


def plan_write_then_read():
    return [{"write": 10, "read": 0}, {"write": 0, "read": 10}]


@pytest.mark.parametrize(
    "plan",
    [
        pytest.param(plan_in_halves, marks=pytest.mark.xfail(strict=True, reason="[phase-counts]")),
        plan_write_then_read,
    ],
)
def test_the_plan_is_allowed_in_the_closed_division(plan):
    for counts in plan():
        MLPERF_CHECKPOINTING.check_counts(counts).raise_for_errors()
