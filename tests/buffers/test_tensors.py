"""Masks, number types that numpy lacks, and arrays on a GPU, seen through snapshots."""

import numpy as np
import pytest

from pytest_hpcinvariants.buffers import Snapshot

CPU, CUDA = (1, 0), (2, 0)


class DeviceArray:
    """Exports as the array API says that an array on a GPU does: to the host only as a copy."""

    def __init__(self, values):
        self.on_device = np.array(values)

    def __dlpack_device__(self):
        return CUDA

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device != CPU or copy is False:
            raise BufferError("the consumer would get a pointer to device memory")
        return self.on_device.copy().__dlpack__()


@pytest.mark.parametrize("digest", [False, True])
def test_a_gpu_array_is_copied_to_the_host_at_each_comparison(digest):
    state = {"u": DeviceArray([1.0, 2.0])}
    snap = Snapshot(state, digest=digest)
    snap.assert_unchanged()
    state["u"].on_device[1] = 3
    assert [1] in snap.diff()['["u"]'].tolist()


@pytest.mark.parametrize("digest", [False, True])
@pytest.mark.parametrize("mask", [np.ma.nomask, False, [1, 0, 0]])
def test_a_changed_mask_is_a_change(digest, mask, failure):
    depth = np.ma.array([1.0, 2.0, 3.0], mask=mask)
    snap = Snapshot(depth, digest=digest)
    depth.mask = np.ma.getmaskarray(depth)
    snap.assert_unchanged()
    depth[2] = np.ma.masked
    message = failure("buffer-changed", snap.assert_unchanged)
    if not digest:
        assert "[2]  3.0  ->  masked (3.0)" in message
        assert snap.diff().tolist() == [[2]]
        snap.assert_unchanged(ignore=2)


def test_a_snapshot_sees_a_write_under_the_mask(failure):
    depth = np.ma.array([1.0, 2.0], mask=[1, 0])
    snap = Snapshot(depth)
    depth.data[0] = 7
    assert "masked (1.0)  ->  masked (7.0)" in failure("buffer-changed", snap.assert_unchanged)


def test_every_type_of_ml_dtypes_is_shown_by_name_and_value(failure):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    kinds = [each for each in vars(ml_dtypes).values() if isinstance(each, type)]
    kinds = [each for each in kinds if issubclass(each, np.generic)]
    assert len(kinds) > 5
    for kind in kinds:
        weights = np.ones((2, 4), kind)[:, ::2]
        snap = Snapshot(weights)
        snap.assert_unchanged()
        weights.view(f"u{weights.itemsize}")[1, 1] ^= 1
        message = failure("buffer-changed", snap.assert_unchanged)
        assert f"({kind.__name__}, shape (2, 2)): 1 of 4 items" in message
        assert "\n  [1, 1]  " in message
        assert ",)" not in message
