import ctypes

import numpy as np
import pytest

from pytest_hpcinvariants import InvariantWarning
from pytest_hpcinvariants.buffers.guards import Guard

RECORD = np.dtype([("id", "i4"), ("v", "f8", (2,)), ("flag", "?")], align=True)


def guard(shape, dtype="f8", *, order="C", pages=False, serial=0):
    return Guard(shape, dtype, order=order, pages=pages, serial=serial)


def messages(guard):
    return [finding.message for finding in guard.check_canaries().findings]


@pytest.mark.parametrize("dtype", ["f8", "u1", "S3", RECORD], ids=str)
@pytest.mark.parametrize("shape", [(), 0, 5, (3, 7)])
def test_one_byte_on_either_side_is_found_and_none_inside(shape, dtype):
    for offset, text in [(0, "1 byte past the end"), (-1, "1 byte before the start")]:
        guarded = guard(shape, dtype)
        start, nbytes = guarded.array.ctypes.data, guarded.array.nbytes
        ctypes.memset(start, 0, nbytes)
        assert messages(guarded) == []
        ctypes.memset(start + (offset or nbytes), 0, 1)
        [message] = messages(guarded)
        assert f"1 byte changed, {text}" in message


def test_an_overrun_gives_its_distance_items_and_bytes():
    guarded = guard((2, 1000))
    end = guarded.array.ctypes.data + guarded.array.nbytes
    ctypes.memset(end + 8000, 0xFF, 16)
    assert messages(guarded) == [
        "overrun of a guarded array (float64, shape (2, 1000)): "
        "16 bytes changed, 8,001 to 8,016 bytes past the end\n"
        f"  as flat items 3000 to 3001: {' '.join(['ff'] * 16)}"
    ]


def test_sly_overruns_change_the_canary_too():
    for serial in range(1, 41):
        source, target = guard(4), guard(4, serial=serial)
        ctypes.memmove(target.array.ctypes.data, source.array.ctypes.data, 33)
        assert messages(target)
        for dtype in ("f4", "f8"):
            summed = guard(4, dtype, serial=serial)
            np.lib.stride_tricks.as_strided(summed.array, (5,))[4] += 1e-9
            assert messages(summed)


def test_with_pages_the_array_ends_at_a_page_and_a_canary_covers_its_start():
    guarded = guard((3, 5), order="F", pages=True)
    a = guarded.array
    assert (a.ctypes.data + a.nbytes) % 4096 == 0
    assert (a.flags.f_contiguous, a.flags.aligned, a.flags.writeable) == (True, True, True)
    a[...] = 0
    assert messages(guarded) == []
    ctypes.memset(a.ctypes.data - 3, 0, 1)
    assert "3 bytes before the start" in messages(guarded)[0]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "dtype", ["?", "i4", "u8", "f4", ">f8", "g", "c8", "c16", "m8[s]", "U2", "S6", RECORD], ids=str
)
def test_one_unwritten_item_is_found(buffers, failure, dtype, order):
    out = buffers.guarded((30, 20), dtype, order=order)
    assert (out.shape, out.dtype) == ((30, 20), np.dtype(dtype))
    assert ": 600 of 600 items never" in failure("unwritten", buffers.assert_written, out)
    zero = np.zeros((), dtype)
    out[:-1] = out[:, :-1] = zero
    assert "never written\n  [29, 19]\n" in failure("unwritten", buffers.assert_written, out)
    buffers.assert_written(out[::-1, :-1])
    out[-1, -1] = zero
    buffers.assert_written(out)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "g", "c16"])
def test_a_nan_that_was_really_written_counts_as_written(buffers, dtype):
    out = buffers.guarded(8, dtype)
    with np.errstate(invalid="ignore"):
        out[:] = [np.nan, -np.nan, np.float64(0) / 0, np.sqrt(-1.0)] * 2
    buffers.assert_written(out)


def test_a_forgotten_field_or_imaginary_part_is_unwritten(buffers, failure):
    records, waves = buffers.guarded(3, RECORD), buffers.guarded(3, "c16")
    records["id"] = records["flag"] = records["v"][:, 0] = records["v"][1:] = waves.real = 1
    assert "1 of 3 items" in failure("unwritten", buffers.assert_written, records)
    assert "3 of 3 items" in failure("unwritten", buffers.assert_written, waves)
    buffers.assert_written(records["id"])


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2"])
def test_narrow_data_that_equals_the_poison_is_no_false_alarm(buffers, dtype):
    out = buffers.guarded((8, 251), dtype)
    for value in out[0, :40].copy():
        out[...] = value
        buffers.assert_written(out)
    large = buffers.guarded(2**19, dtype)
    poison = large.copy()
    large.view("u1")[:] = np.random.default_rng(0).integers(0, 256, large.nbytes)
    assert (large == poison).any()
    buffers.assert_written(large)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2"])
@pytest.mark.parametrize("missed", [np.s_[-1], np.s_[:, 0], np.s_[3, 5:9]])
def test_a_row_column_or_run_of_narrow_items_is_found(buffers, failure, dtype, missed):
    out = buffers.guarded((20, 30), dtype)
    written = np.ones(out.shape, bool)
    written[missed] = False
    out[written] = 0
    assert f": {(~written).sum()} of 600" in failure("unwritten", buffers.assert_written, out)


def test_an_array_too_small_to_judge_warns(buffers):
    out = buffers.guarded(1, "u1")
    with pytest.warns(InvariantWarning, match="too small"):
        buffers.assert_written(out)


def test_bad_arguments_are_refused(buffers):
    with pytest.raises(ValueError, match="a copy too"):
        buffers.assert_written(buffers.guarded(3).copy())
    with pytest.raises(TypeError, match="pointers to objects"):
        buffers.guarded(3, object)
    with pytest.raises(ValueError, match="negative"):
        buffers.guarded(-1)
    with pytest.raises(ValueError, match="order='K'"):
        buffers.guarded(3, order="K")
