import functools
import subprocess
import sys

import numpy as np
import pytest

from pytest_hpcinvariants.buffers import Layout, inspect_buffer, rules

NAN, INF = np.nan, np.inf


def inspect(data, write_id, *, ids=None, **options):
    layout = Layout("FIELD", len(data), write_id=True, pad_to=8, **options)
    raw = layout.allocate()
    raw[: len(data) + 1] = [*data, write_id]
    return inspect_buffer(raw, layout, **(ids or {}))


def broken(report):
    return [finding.rule for finding in report.findings]


@pytest.mark.parametrize(("size", "length"), [(0, 8), (1, 8), (7, 8), (8, 16)])
def test_a_new_buffer_is_data_id_and_padding_and_has_no_findings(size, length):
    layout = Layout(name="X", size=size, write_id=True, pad_to=8)
    raw = layout.allocate()
    np.testing.assert_array_equal(raw, [NAN] * size + [0] + [NAN] * (length - size - 1))
    assert inspect_buffer(raw, layout).findings == []


@pytest.mark.parametrize("write_id", [NAN, INF, -INF, 1.5, -1, 1e-300])
def test_an_id_must_be_finite_whole_and_not_negative(write_id):
    report = inspect([1.0], write_id, ids={"expected_id": 1, "min_id": 1})
    assert broken(report) == ["write-id"]
    assert "finite, whole and not negative" in str(report)


def test_expected_and_least_ids():
    assert inspect([1.0], 3, ids={"expected_id": 3, "min_id": 3}).ok
    assert "is 3, but 0 was expected" in str(inspect([1.0], 3, ids={"expected_id": 0}))
    assert "is 3, but must be at least 4" in str(inspect([1.0], 3, ids={"min_id": 4}))


def test_padding_keeps_its_fill_to_the_byte():
    layout = Layout("X", 1, write_id=True, pad_to=8)
    raw = layout.allocate()
    raw[2:] = -NAN
    assert inspect_buffer(raw, layout).ok
    raw[3] = 1.0
    raw.view("u8")[7:] += 1
    [finding] = inspect_buffer(raw, layout).findings
    assert finding.rule == "padding"
    assert "[3]  nan  ->  1.0" in finding.message
    assert "[7]  nan (0x7ff8000000000000)  ->  nan (0xfff8000000000001)" in finding.message


@pytest.mark.parametrize(
    ("data", "write_id", "options", "count"),
    [
        ([NAN, 1], 0, {}, 0),
        ([NAN, 1], 1, {}, 1),
        ([NAN, 1], 1, {"allow_nan": True}, 0),
        ([-INF, 1], 0, {}, 1),
        ([INF, NAN], 2, {}, 2),
        ([INF, NAN], 2, {"allow_inf": True}, 1),
        ([INF, NAN], 2, {"allow_inf": True, "allow_nan": True}, 0),
    ],
)
def test_non_finite_data(data, write_id, options, count):
    assert broken(inspect(data, write_id, **options)) == ["non-finite"] * count


def test_without_an_id_data_is_published_once_it_is_touched():
    layout = Layout("X", 2, rules=[rules.one_of(1.0)])
    raw = layout.allocate()
    assert inspect_buffer(raw, layout).ok
    raw[0] = 1.0
    assert broken(inspect_buffer(raw, layout)) == ["non-finite", "one-of"]
    raw[1] = 1.0
    assert inspect_buffer(raw, layout).ok
    with pytest.raises(ValueError, match="write_id=True"):
        inspect_buffer(raw, layout, min_id=1)


@pytest.mark.parametrize("write_id", [0, 1, 5])
@pytest.mark.parametrize("value", [NAN, 1.0, 0.0, 0.5])
def test_one_of_accepts_just_the_initial_state_and_a_published_value(value, write_id):
    fine = np.isnan(value) if write_id == 0 else value == 1.0
    report = inspect([value], write_id, rules=[rules.one_of(1.0)], allow_nan=True)
    assert broken(report) == ([] if fine else ["one-of"])


def test_within_takes_scalars_and_live_arrays():
    assert inspect([0, 1, NAN], 0, rules=[rules.within(lower=0, upper=1)]).ok
    report = inspect([-1, 0.5, 2], 1, rules=[rules.within(lower=0, upper=[1, 1, 1])])
    assert broken(report) == ["within"]
    assert "[0]  -1.0  <  0.0" in str(report)
    assert "[2]  2.0  >  1.0" in str(report)

    upper = np.full(2, NAN)
    below_upper = [rules.within(upper=upper)]
    assert inspect([3, 4], 1, rules=below_upper).ok
    upper[:] = 3
    assert "[1]  4.0  >  3.0" in str(inspect([3, 4], 1, rules=below_upper))
    assert "a bound has 2 items" in str(inspect([1, 1, 1], 1, rules=below_upper))
    crossed = [rules.within(lower=[0, 4], upper=upper)]
    assert "lower bound above the upper" in str(inspect([NAN, NAN], 0, rules=crossed))


def test_length_and_severity():
    assert inspect([0] * 144, 1, rules=[rules.length(multiple_of=6)]).findings == []
    assert broken(inspect([0] * 10, 1, rules=[rules.length(multiple_of=6)])) == ["length"]
    warned = inspect([0] * 10, 1, rules=[rules.length(multiple_of=6, severity="warning")])
    assert (warned.ok, broken(warned)) == (True, ["length"])


def test_a_rule_is_one_function_and_cannot_write_or_raise():
    def sums_to(total, data, write_id):
        return None if data.sum() == total else f"sum {data.sum()} at id {write_id}"

    def scribbles(data, write_id):
        data[0] = 0

    assert inspect([1, 2], 4, rules=[functools.partial(sums_to, 3)]).ok
    report = inspect([1, 2], 4, rules=[functools.partial(sums_to, 1), scribbles, lambda *_: False])
    assert broken(report) == ["sums-to", "scribbles", "lambda"]
    assert report.findings[0].message == "FIELD: sum 3.0 at id 4"
    assert "read-only" in report.findings[1].message
    assert "returned a bool" in report.findings[2].message


def test_every_finding_is_reported_and_the_dump_labels_the_regions():
    layout = Layout("FLAG", 2, write_id=True, pad_to=8, rules=[rules.one_of(1.0)])
    raw = np.array([INF, 1, -2, NAN, 9, NAN, NAN, NAN])
    report = inspect_buffer(raw, layout)
    raw[:] = 0
    assert broken(report) == ["write-id", "padding", "non-finite", "one-of"]
    assert report.dump().splitlines() == [
        "FLAG, 8 items:",
        "  data      [0]    inf",
        "            [1]    1.0",
        "  write id  [2]    -2.0",
        "  padding   [3]    nan",
        "            [4]    9.0",
        "            [5:8]  nan",
    ]
    assert len(inspect(np.arange(1e4), 1).dump().splitlines()) < 20


def test_bytes_are_float64_and_floats_keep_their_own_type():
    layout = Layout(
        "X", 1, write_id=True, pad_to=4, rules=[rules.one_of(0.1), rules.within(0, 0.1)]
    )
    raw = np.array([0.1, 1, NAN, NAN])
    for same in (raw.tobytes(), raw.astype("f4"), raw.astype(">f8"), raw.repeat(2)[::2]):
        assert inspect_buffer(same, layout).findings == []
    for wrong in (raw[:2], raw[:0], raw.repeat(2), raw.tobytes() + b"x", b""):
        report = inspect_buffer(wrong, layout)
        assert broken(report) == ["length"]
        assert report.dump().startswith("X, ")
    with pytest.raises(TypeError, match="not int64"):
        inspect_buffer(np.zeros(4, "i8"), layout)


@pytest.mark.filterwarnings("error")
def test_no_content_makes_it_raise_or_write():
    random = np.random.default_rng(1)
    layout = Layout("X", 5, write_id=True, pad_to=8, rules=[rules.one_of(1), rules.within(0, 1)])
    special = np.array([NAN, INF, 0, 1, 1e308]).view("u8").tolist()
    for _ in range(100):
        words = [*special, 0x7FF0000000000001, *random.integers(0, 2**63, 3).tolist()]
        raw = random.choice(np.array(words, "u8"), 8).view("f8")
        before = raw.tobytes()
        report = inspect_buffer(raw, layout, expected_id=1, min_id=1)
        assert "raised" not in str(report) + report.dump()
        assert raw.tobytes() == before


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Layout("X", -1), "size=-1"),
        (lambda: Layout("X", 1.5), "size=1.5"),
        (lambda: Layout("X", 1, pad_to=0), "pad_to=0"),
        (lambda: Layout("X", 1, write_id=3), "True or False"),
        (lambda: Layout("X", 1, rules=[1.0]), "not a function"),
        (lambda: rules.one_of(), "one or more numbers"),
        (lambda: rules.one_of(1, severity="fatal"), "severity"),
        (lambda: rules.within(), "lower=, upper= or both"),
        (lambda: rules.within(lower=NAN), "would allow anything"),
        (lambda: rules.within(lower=2, upper=1), "above upper"),
        (lambda: rules.length(multiple_of=0), "at least 1"),
        (lambda: inspect_buffer(Layout("X", 1), np.zeros(1)), "buffer comes first"),
    ],
)
def test_bad_arguments_are_refused(make, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        make()


def test_the_library_needs_neither_pytest_nor_mpi():
    program = (
        "import sys; from pytest_hpcinvariants.buffers import *; x = Layout('x', 1);"
        "assert inspect_buffer(x.allocate(), x).ok;"
        "assert not {'pytest', 'mpi4py'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
