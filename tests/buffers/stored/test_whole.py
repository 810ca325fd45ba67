import io
import pickle
import re
import zipfile

import numpy as np
import pytest

from pytest_hpcinvariants.buffers.stored import formats
from pytest_hpcinvariants.buffers.stored.whole import WholeResult
from pytest_hpcinvariants.buffers.tolerances import Tolerance

BITWISE = Tolerance()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "u.npy"


def mismatch(path, values, tolerance=BITWISE):
    result = WholeResult(values, "u", tolerance)
    return result.compare(path.with_suffix(result.suffix)).problem or None


def store(path, values):
    result = WholeResult(values, "u", BITWISE)
    result.save(path.with_suffix(result.suffix))


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "array",
    [
        np.array(1.5),
        np.zeros((0, 3)),
        np.array([np.nan, -0.0], ">f4"),
        np.arange(24).reshape(4, 6).T,
        np.arange(24).reshape(4, 6)[::-1, ::2],
        np.ones(3, "g"),
        np.ones(3, [("\N{GREEK SMALL LETTER RHO}", "f8")]),
        np.array(["2020-01-01", "NaT"], "M8[D]"),
        np.ones(3, np.dtype("u1,f8", align=True)),
        np.ones(2, [(f"field_{i}", "u1") for i in range(999)]),
    ],
)
def test_what_is_written_matches(path, array):
    assert mismatch(path, array).endswith(") has no stored file")
    store(path, array)
    assert mismatch(path, array) is None
    assert list(path.parent.iterdir()) == [path]
    assert np.load(path, max_header_size=10**6).shape == array.shape


def test_a_file_from_a_machine_of_the_other_byte_order_matches(path):
    store(path, np.array([1.0, np.nan], ">f8"))
    assert mismatch(path, np.array([1.0, np.nan], "<f8")) is None
    assert "[0]  1.0  ->  2.0" in mismatch(path, np.array([2.0, np.nan], "<f8"))


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        (b"", "cannot be read"),
        (npy(np.zeros(4))[:-1], "cut short"),
        (npy(np.zeros(4))[:30], "cut short"),
        (npy(np.zeros(4)) + b"\n", "longer than its header says"),
        (npy(np.zeros(4)).replace(b"(4,)", b"((4,"), "damaged"),
        (npy(np.zeros(4, object), allow_pickle=True), "not a plain .npy"),
        (pickle.dumps(np.zeros(4)), "not a plain .npy"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (npy(np.zeros((1, 4))), "was stored as (float64, shape (1, 4))"),
        (npy(np.zeros(4, "i8")), "was stored as (int64, shape (4,))"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_a_mismatch_that_an_update_mends(path, contents, reason):
    path.write_bytes(contents)
    assert reason in mismatch(path, np.zeros(4), Tolerance(rtol=1.0))
    assert path.read_bytes() == contents
    store(path, np.zeros(4))
    assert mismatch(path, np.zeros(4)) is None


def test_a_write_that_fails_leaves_nothing(path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(formats.os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        store(path, np.ones(4))
    assert list(path.parent.iterdir()) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("old", "new", "tolerance", "matches"),
    [
        (1.0, 1 + 1e-13, Tolerance(rtol=1e-12), True),
        (1.0, 1 + 1e-11, Tolerance(rtol=1e-12), False),
        (0.0, 1e-300, Tolerance(rtol=1e-3), False),
        (0.0, 1e-300, Tolerance(atol=1e-12), True),
        (0.0, -0.0, Tolerance(rtol=0), True),
        (0.0, -0.0, BITWISE, False),
        (np.nan, -np.nan, Tolerance(rtol=0), True),
        (1.0, np.nan, Tolerance(atol=1e9), False),
        (np.inf, np.inf, Tolerance(rtol=0.1), True),
        (np.inf, 1.0, Tolerance(rtol=0.1), False),
        (1j, 1.01j, Tolerance(rtol=0.1), True),
        (2**62, 2**62 + 1, Tolerance(atol=0), False),
        (np.int8(-128), np.int8(127), Tolerance(atol=254), False),
        (np.int8(-128), np.int8(127), Tolerance(atol=255), True),
        (np.uint8(3), np.uint8(2), Tolerance(atol=1), True),
        (True, False, Tolerance(atol=0.5), False),
    ],
)
def test_tolerances(path, old, new, tolerance, matches):
    for shape in [(), (2,)]:
        store(path, np.full(shape, old))
        assert (mismatch(path, np.full(shape, new), tolerance) is None) == matches


def test_the_worst_item_is_named_and_the_advised_tolerances_are_tight(path):
    random = np.random.default_rng(0)
    old = random.normal(size=(300, 200))
    new = old * (1 + random.normal(size=old.shape) * 1e-9)
    new[250, 7] += 1e-4
    store(path, old)
    for given in (BITWISE, Tolerance(rtol=1e-10), Tolerance(rtol=1e-10, atol=1e-9)):
        message = mismatch(path, new, given)
        assert f"worst item: [250, 7]  {old[250, 7]}  ->  {new[250, 7]}" in message
        choices = re.search(r"It would pass with (.*)\.$", message)[1].split(" or with ")
        assert len(choices) == 2
        for choice in choices:
            bounds = {name: float(bound) for name, bound in re.findall(r"(\w+)=([^,]+)", choice)}
            assert mismatch(path, new, Tolerance(**bounds)) is None
            assert mismatch(path, new, Tolerance(**{k: 0.85 * v for k, v in bounds.items()}))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("new", "advice"),
    [
        ([-0.0, 1.0], "It would pass with rtol=0 or with atol=0."),
        ([0.25, 1.0], "It would pass with atol=0.26."),
        ([0.0, np.nan], "No tolerance would pass"),
        ([0.0, np.inf], "No tolerance would pass"),
        (np.ma.array([0.0, 1.0], mask=[0, 1]), "No tolerance would pass"),
    ],
)
def test_only_tolerances_that_can_pass_are_advised(path, new, advice):
    store(path, [0.0, 1.0])
    assert advice in mismatch(path, new)


@pytest.mark.parametrize("dtype", ["f8", "U2", "i4,f8"])
def test_the_mask_is_stored_and_what_it_hides_is_not(path, dtype):
    def masked(values, mask):
        return np.ma.array(np.array(values).astype(dtype), mask=mask)

    store(path, masked([1, 2, 3], [0, 1, 0]))
    assert np.load(path).dtype.names == ("ma_data", "ma_mask")
    assert mismatch(path, masked([1, 9, 3], [0, 1, 0])) is None
    assert "1 of 3 items" in mismatch(path, masked([1, 2, 4], [0, 1, 0]))
    assert "2 of 3 items" in mismatch(path, masked([1, 2, 3], True))
    assert "[1]  masked" in mismatch(path, masked([1, 0, 3], False).data)

    store(path, masked([1, 2, 3], False).data)
    assert mismatch(path, masked([1, 2, 3], False)) is None
    assert "3 of 3 items" in mismatch(path, masked([1, 2, 3], True), BITWISE)


def make_state():
    return {
        "fields": [np.arange(6.0).reshape(2, 3), np.ma.array([1, 2], mask=[0, 1])],
        "names": np.array(["a", None, "\udc80\0"], object),
        "../step": 1000,
        "numbers": (0.1, float("nan"), -float("inf"), 1 + 2j, True, 2**70),
        3: {"nothing": None, "empty": []},
    }


def test_a_container_is_one_archive_that_numpy_reads_without_pickle(path):
    store(path, make_state())
    [file] = path.parent.iterdir()
    written = file.read_bytes()
    assert mismatch(path, dict(reversed(make_state().items()))) is None
    with np.load(file, allow_pickle=False) as archive:
        assert archive["0"].tolist() == [[0, 1, 2], [3, 4, 5]]
        assert b'"[\\"fields\\"][0]": {\n   "array": "0.npy"' in archive["contents.json"]
    store(path, make_state())
    assert file.read_bytes() == written


def test_a_container_names_each_place_and_one_tolerance_for_all(path):
    store(path, make_state())
    state = make_state()
    state["fields"][0][1, 2] += 1e-6
    state["numbers"] = (0.1 + 1e-3, *state["numbers"][1:])
    message = mismatch(path, state)
    assert "differs bitwise in 2 places" in message
    assert '["fields"][0] (float64, shape (2, 3)): 1 of 6 items changed\n  [1, 2]  5.0' in message
    assert '["numbers"][0] was 0.1 and is now 0.101' in message
    assert message.endswith("It would pass with rtol=0.011 or with atol=0.0011.")
    assert mismatch(path, state, Tolerance(rtol=0.011)) is None

    state["../step"] += 1
    state["names"][0] = "b"
    del state[3]["nothing"]
    message = mismatch(path, state, Tolerance(rtol=0.011))
    assert "was 1000 and is now 1001" in message
    assert '[0]  "a"  ->  "b"' in message
    assert '[3]["nothing"] (None) was removed' in message
    assert "would pass" not in message


def test_a_tolerance_for_floats_does_not_cover_the_indices_beside_them(path):
    store(path, {"u": np.ones(1), "cells": np.array([1000])})
    moved = {"u": np.ones(1), "cells": np.array([1001])}
    assert "no tolerance applies" in mismatch(path, moved, Tolerance(rtol=0.01))
    assert "would pass" not in mismatch(path, moved)
    store(path, {"counts": np.array([1000])})
    assert mismatch(path, {"counts": np.array([1001])}, Tolerance(rtol=0.01)) is None


def test_in_a_container_the_floats_of_records_take_the_tolerance(path):
    def particles(number, x):
        return {"particles": np.array([(number, (0.0, x))] * 2, [("id", "i8"), ("x", "f8", 2)])}

    store(path, particles(1000, 1.0))
    assert mismatch(path, particles(1000, 1.001), Tolerance(rtol=0.01)) is None
    assert "2 of 2 items" in mismatch(path, particles(1000, 1.1), Tolerance(rtol=0.01))
    assert "2 of 2 items" in mismatch(path, particles(1001, 1.0), Tolerance(rtol=0.01))


def test_an_array_that_became_a_container_is_told_so(path):
    store(path, np.zeros(2))
    assert '["u"] (float64, shape (2,)) was added' in mismatch(path, {"u": np.zeros(2)})


def test_a_damaged_archive_is_a_mismatch(path):
    file, state = path.with_suffix(".npz"), {"u": np.full(99, 1.5)}
    store(path, state)
    good = file.read_bytes()
    for bad in (good[:-9], good.replace(np.float64(1.5).tobytes(), bytes(8), 1)):
        file.write_bytes(bad)
        assert "cannot be read: it is damaged" in mismatch(path, state)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("contents.json", '{"format": 1, "leaves": {"": {"array": "0.npy"}}}')
        archive.writestr("0.npy", npy(np.zeros(1, object), allow_pickle=True))
    assert "cannot be read" in mismatch(path, state)


def test_types_of_ml_dtypes_keep_their_names_and_take_tolerances(path):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"):
        old, new = (np.array([1, n]).astype(getattr(ml_dtypes, name)) for n in (2, 3))
        store(path, old)
        assert mismatch(path, old) is None
        assert f"({name}, shape (2,)) differs bitwise in 1 of 2" in mismatch(path, new)
        assert "[1]  2.0  ->  3.0" in mismatch(path, new)
        assert mismatch(path, new, Tolerance(atol=1)) is None
        assert f"was stored as ({name}, " in mismatch(path, old.astype("f4"))
        assert "was stored as" in mismatch(path, old.view(f"u{old.itemsize}"))
