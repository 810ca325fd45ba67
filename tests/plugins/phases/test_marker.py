import asyncio

import pytest

from pytest_hpcinvariants.phases import MLPERF_CHECKPOINTING


@pytest.fixture
def written(phases):
    with phases.invocation(write=10):
        pass


@pytest.mark.phases(structure=MLPERF_CHECKPOINTING)
def test_a_fixture_and_a_coroutine_can_each_make_an_invocation(written, phases):
    async def read():
        with phases.invocation(read=10):
            await asyncio.sleep(0)

    asyncio.run(read())


def test_each_fault_fails_its_test(run):
    result = run(
        """
        import time
        import pytest
        from pytest_hpcinvariants.phases import MLPERF_CHECKPOINTING, Structure

        rule = pytest.mark.phases(MLPERF_CHECKPOINTING)

        @rule
        def test_good(phases):
            with phases.invocation(write=10, read=0): pass
            with phases.invocation(write=0, read=10): pass

        @rule
        def test_counts(phases):
            with phases.invocation(write=20, read=10): pass

        @rule
        def test_nested(phases):
            with phases.invocation(write=10), phases.invocation(read=10): pass

        @pytest.mark.phases(Structure([{"write": 1}, {"read": 1}], max_gap="1 ms"))
        def test_slow(phases):
            with phases.invocation(write=1): pass
            time.sleep(0.002)
            with phases.invocation(read=1): pass

        @rule
        def test_swallowed(phases):
            with phases.invocation(write=10): pass
            with pytest.raises(OSError), phases.invocation(read=10): raise OSError

        @rule
        def test_own_failure(phases):
            with phases.invocation(write=10): raise OSError("disk full")

        @rule
        def test_no_fixture(): pass

        def test_no_marker(phases):
            with phases.invocation(write=10): pass

        @pytest.mark.phases([{"write": 10}])
        def test_bad_marker(): pass

        @pytest.fixture
        def late(phases):
            yield
            with phases.invocation(read=10): pass

        @rule
        def test_too_late(phases, late):
            with phases.invocation(write=10, read=10): pass

        @rule
        @pytest.mark.hpc_ignore("phase-structure")
        def test_ignored(phases):
            with phases.invocation(write=1): pass
        """,
        "--strict-markers",
    )
    result.assert_outcomes(passed=3, failed=7, errors=2)
    result.stdout.fnmatch_lines(
        [
            "*test_bad_marker: the phases marker takes a Structure*",
            "*test_too_late: nothing would check phases.invocation*",
            "[[]phase-structure] invocation 1 is write=20 read=10, but must be*",
            "    1  write=20 read=10   took * test_it.py:14",
            "[[]phase-overlap] invocation 2 started * before invocation 1 ended*",
            "[[]phase-gap] invocation 2 started * over the limit of 1.00 ms",
            "[[]phase-structure] the run ended after 1 invocation*",
            "Left out: 1 invocation that raised or never ended.",
            "E * OSError: disk full",
            "[[]nothing-checked] the test is marked phases, but timed no invocation*",
            "*test_no_marker: nothing would check phases.invocation*",
            "invocations checked: 10",
        ]
    )
    result.stdout.no_fnmatch_line("*pytest_hpcinvariants/*")


def test_a_run_that_does_not_use_phases_does_not_import_them(run):
    result = run("""
        import sys
        def test_it(): assert "pytest_hpcinvariants.phases" not in sys.modules
    """)
    result.assert_outcomes(passed=1)
