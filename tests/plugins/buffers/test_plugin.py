"""What happens at the end of a test, seen from outside a real run."""

import textwrap

import pytest

PREAMBLE = """
import ctypes, numpy as np, pytest
from pytest_hpcinvariants.buffers import Layout, inspect_buffer, rules

FLAG = Layout(name="SHUTDOWN", size=1, write_id=True, pad_to=8, rules=[rules.one_of(1.0)])

@pytest.fixture
def grid(): return np.zeros((3, 3))

@pytest.fixture
def raw(): return FLAG.allocate()
"""


def module(tests):
    return PREAMBLE + textwrap.dedent(tests)


def expect(found, expected):
    assert found.keys() == expected.keys()
    for name, (kind, *texts) in expected.items():
        assert found[name].kind == kind, (name, found[name].text)
        assert "pytest_hpcinvariants/" not in found[name].text
        for text in texts:
            assert text in found[name].text, name


def test_the_marker_and_guards(outcomes):
    found = outcomes(
        module("""
        keeps_grid = pytest.mark.buffers(unchanged=["grid"])

        @keeps_grid
        def test_reads(grid, raw): raw[0] = grid.sum()

        @keeps_grid
        def test_writes(grid): grid[1, 2] = -0.0

        @keeps_grid
        @pytest.mark.xfail(strict=True)
        def test_expected(grid): grid += 1

        @keeps_grid
        class TestBoth:
            @pytest.mark.buffers(unchanged="data")
            @pytest.mark.parametrize("data", [bytearray(2)], ids=["x"])
            def test_both(self, grid, data): grid[0, 0] = data[1] = 1

        @pytest.mark.buffers(unchanged=["gird"])
        def test_typo(grid): pass

        @pytest.mark.buffers(unchange=["grid"])
        def test_keyword(grid): pass

        @pytest.mark.buffers(unchanged=[np.zeros(1)])
        def test_not_a_name(grid): pass

        @pytest.mark.buffers(unchanged=["tmp_path"])
        def test_not_a_buffer(tmp_path): pass

        @pytest.mark.buffers
        def test_bare(grid): pass

        def test_no_with(buffers, grid):
            buffers.unchanged(grid)
            grid += 1

        def test_inside(buffers):
            ctypes.memset(buffers.guarded(4).ctypes.data, 0, 32)

        def test_overrun(buffers):
            ctypes.memset(buffers.guarded(4).ctypes.data, 0, 33)

        def test_copies_too_much(buffers):
            ctypes.memmove(buffers.guarded(4).ctypes.data, buffers.guarded(4).ctypes.data, 40)

        @pytest.fixture
        def late(buffers):
            out = buffers.guarded(4)
            yield
            ctypes.memset(out.ctypes.data - 1, 0, 1)

        def test_underrun_in_teardown(late): pass

        def test_no_ranks(buffers): buffers.assert_same_on_all_ranks([1.0])
        """)
    )
    expect(
        found,
        {
            "test_reads": ["passed"],
            "test_writes": ["failure", "[buffer-changed] grid (", "[1, 2]  0.0  ->  -0.0"],
            "test_expected": ["skipped"],
            "test_both[x]": ["failure", "] grid (", "] data ("],
            "test_typo": ["failure", "no argument 'gird' (did you mean 'grid'?)"],
            "test_keyword": ["failure", "did you mean 'unchanged'"],
            "test_not_a_name": ["failure", "takes names of arguments"],
            "test_not_a_buffer": ["failure", "tmp_path: a PosixPath is not a buffer"],
            "test_bare": ["failure", "[nothing-checked]"],
            "test_no_with": ["failure", "[nothing-checked]", "`with buffers", "at test_it.py:"],
            "test_inside": ["passed"],
            "test_overrun": [
                "failure",
                "[buffer-overrun]",
                "1 byte past the end",
                "at test_it.py:",
            ],
            "test_copies_too_much": ["failure", "1 to 8 bytes past the end"],
            "test_underrun_in_teardown": ["error", "1 byte before the start"],
            "test_no_ranks": ["failure", "[nothing-checked]", "mpi(n=2)"],
        },
    )


def test_the_sweep(outcomes):
    found = outcomes(
        module("""
        def test_healthy(buffers, raw):
            sent = []
            buffers.watch(raw, FLAG, expected_id=lambda: len(sent))
            raw[:2] = 1
            sent.append(1)

        def test_several(buffers):
            flags = [FLAG.allocate() for _ in range(3)]
            for flag in flags * 2:
                buffers.watch(flag, FLAG)
            flags[0][0] = flags[2][0] = 1.0

        def test_block(buffers, raw):
            with buffers.watch(raw, FLAG, min_id=1) as same:
                same[5] = 0.0
            raw[5] = np.nan
            raw[0] = 0.5

        def test_back_since_the_watch(buffers, raw):
            raw[:2] = 1, 5
            buffers.watch(raw, FLAG)
            raw[1] = 4

        def test_back_since_an_inspection(buffers, raw):
            buffers.watch(raw, FLAG)
            raw[:2] = 1, 5
            assert inspect_buffer(raw[:], FLAG).ok
            raw[1] = 4
            assert not inspect_buffer(raw, FLAG).ok

        def test_history_ends_with_the_watch(buffers, raw):
            with buffers.watch(raw, FLAG):
                raw[:2] = 1, 5
            raw[1] = 4
            buffers.watch(raw, FLAG)

        @pytest.fixture
        def watched(buffers, raw):
            with buffers.watch(raw, FLAG):
                yield raw

        def test_block_in_a_fixture(watched): watched[0] = 1.0

        @pytest.fixture
        def spoiled_late(watched):
            yield
            watched[0] = 1.0

        def test_spoiled_in_teardown(spoiled_late): pass

        @pytest.mark.hpc_ignore("one-of")
        def test_ignored(watched): watched[0] = 1.0
        """)
    )
    expect(
        found,
        {
            "test_healthy": ["passed"],
            "test_several": ["failure", "write id  [1]    0.0"],
            "test_block": ["failure", "[write-id]", "[padding]"],
            "test_back_since_the_watch": ["failure", "went back from 5 to 4"],
            "test_back_since_an_inspection": ["failure", "went back from 5 to 4"],
            "test_history_ends_with_the_watch": ["passed"],
            "test_block_in_a_fixture": ["failure", "[one-of] SHUTDOWN"],
            "test_spoiled_in_teardown": ["error", "[one-of] SHUTDOWN"],
            "test_ignored": ["passed"],
        },
    )
    assert found["test_several"].text.count("[one-of]") == 2
    assert "[one-of]" not in found["test_block"].text


def test_warn_gives_filterable_warnings_and_findings_explain_a_failure(run):
    result = run(
        module("""
        def stray(buffers, raw):
            buffers.watch(raw, FLAG)
            raw[0] = 1.0

        def test_warns(buffers, raw): stray(buffers, raw)

        @pytest.mark.filterwarnings("ignore::pytest_hpcinvariants.InvariantWarning")
        def test_silenced(buffers, raw): stray(buffers, raw)

        @pytest.mark.filterwarnings("error:.one-of")
        def test_promoted(buffers, raw): stray(buffers, raw)

        def test_explained(buffers):
            ctypes.memset(buffers.guarded(4).ctypes.data, 0, 33)
            assert False
        """),
        "--hpc-inspect-buffers=warn",
    )
    result.assert_outcomes(passed=2, failed=2, warnings=1)
    result.stdout.fnmatch_lines(["*Captured findings*", "*buffer-overrun*", "buffers checked: 4"])


def test_off_never_looks_at_the_buffer(run):
    source = module("""
        def test_off(buffers):
            with buffers.watch("not even a buffer", FLAG) as same:
                assert same == "not even a buffer"
    """)
    run(source, "-o", "hpc_inspect_buffers=off").assert_outcomes(passed=1)
    result = run(source, "--hpc-inspect-buffers=loud")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*'loud' is not one of fail, warn and off"])
