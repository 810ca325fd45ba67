import array
import ctypes
import mmap
import tracemalloc

import numpy as np
import pytest

from pytest_hpcinvariants import InvariantError
from pytest_hpcinvariants.buffers import Snapshot, blocks

PADDED = np.dtype([("flag", "u1"), ("x", ">f8", (2,)), ("tag", "S3")], align=True)
DTYPES = ["?", "u1", ">i2", "f2", "f4", ">f8", "g", "c16", "G", "M8[s]", "S5", "U3", "V7", PADDED]
VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::-1, ::2],
    lambda a: a.transpose(1, 2, 0)[1:, :, ::-3],
    lambda a: a[2, :, 1],
    lambda a: a[1, 2, 3, ...],
    lambda a: a[:0],
]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_ITEMS", 7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.usefixtures("small_blocks")
def test_diff_finds_exactly_the_flipped_bits_in_any_dtype_and_view(dtype, failure):
    random = np.random.default_rng(0)
    for view in VIEWS:
        raw = random.integers(0, 256, 5 * 6 * 7 * np.dtype(dtype).itemsize, "u1")
        a = view(raw.view(dtype).reshape(5, 6, 7))
        snap, hashed = Snapshot(a), Snapshot(a, digest=True)
        snap.assert_unchanged()
        hashed.assert_unchanged()
        assert snap.diff().shape == hashed.diff().shape == (0, a.ndim)
        if not a.size:
            continue
        flipped = np.asarray(random.random(a.shape) < 0.3)
        flipped.flat[-1] = True
        a[..., None].view("u1")[..., 0][flipped] ^= 1
        assert snap.diff().shape == np.argwhere(flipped).shape
        assert snap.diff().tolist() == np.argwhere(flipped).tolist()
        assert set(map(tuple, snap.diff())) <= set(map(tuple, hashed.diff()))
        assert f": {flipped.sum()} of {a.size} " in failure("buffer-changed", snap.assert_unchanged)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(8),
        lambda: array.array("d", range(8)),
        lambda: mmap.mmap(-1, 8),
        lambda: memoryview(bytearray(16))[::2],
        lambda: (ctypes.c_int * 8)(),
    ],
)
def test_other_buffers(make):
    buffer = make()
    snap = Snapshot(buffer)
    snap.assert_unchanged()
    buffer[5] = 9
    assert snap.diff().tolist() == [[5]]


def test_nan_and_signed_zero_compare_by_their_bits(failure):
    a = np.array([np.nan, 0.0, 1.0, np.nan])
    snap = Snapshot(a)
    a[0] = np.nan
    snap.assert_unchanged()
    a[1] = -0.0
    a.view("u8")[3:] += 1
    assert failure("buffer-changed", snap.assert_unchanged).splitlines()[1:] == [
        "  [1]  0.0  ->  -0.0",
        "  [3]  nan (0x7ff8000000000000)  ->  nan (0x7ff8000000000001)",
    ]


def test_padding_and_the_fields_outside_a_view_are_no_part_of_the_items():
    records = np.zeros(4, PADDED)
    whole, flags = Snapshot(records), Snapshot(records[["flag", "tag"]])
    records.view("u1")[1] = 0xFF
    whole.assert_unchanged()
    records["x"][2, 1] = 5.0
    flags.assert_unchanged()
    assert whole.diff().tolist() == [[2]]


@pytest.mark.usefixtures("small_blocks")
def test_a_failure_gives_name_count_ranges_values_and_map():
    grid = np.zeros((4, 10))
    snap = Snapshot(grid)
    grid[0, 5:9] = [1, 2, 3, 4]
    grid[2, 9] = grid[3, 0] = 7
    with pytest.raises(InvariantError) as caught:
        snap.assert_unchanged()
    [finding] = caught.value.findings
    assert "test_snapshots.py:" in finding.location
    assert finding.message.splitlines() == [
        "grid (float64, shape (4, 10)): 6 of 40 items changed",
        "  [0, 5:9]          0.0, 0.0, 0.0, ...  ->  1.0, 2.0, 3.0, ...",
        "  [2, 9] to [3, 0]  0.0, 0.0  ->  7.0, 7.0",
        "",
        "  0 |.....####.|",
        "  1 |..........|",
        "  2 |.........#|",
        "  3 |#.........|",
    ]


@pytest.mark.parametrize("digest", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), [((900, 700), "f8"), ((40, 50), "S3000")])
def test_a_failure_is_short_however_much_changed(shape, dtype, digest, failure):
    a = np.full(shape, "1" * 300 if dtype != "f8" else 1, dtype)
    snap = Snapshot(a, digest=digest)
    a[:, ::2] = 2
    message = failure("buffer-changed", snap.assert_unchanged)
    assert len(message) < 2500
    assert digest or f"... and {a.size // 2 - 8:,} more ranges" in message


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "index",
    [
        *(np.s_[1:-1], np.s_[1:-1, 1:-1], np.s_[..., -1], np.s_[::-2, None, 3:0:-2], np.s_[3:3]),
        *(0, -1, (1, 2, 3), [0, -1], np.s_[:, [0, 2], [1, -1]], np.s_[[1, 3], ::4, 2]),
        *([True, False, False, True, False], np.ix_([0, 1], [2, 3]), np.s_[:, np.arange(6) > 3]),
        np.arange(5 * 6 * 9).reshape(5, 6, 9) % 5 == 0,
    ],
)
def test_ignore_leaves_out_exactly_what_numpy_selects(index, failure):
    for order in "CF":
        a = np.zeros((5, 6, 9), order=order)
        snap = Snapshot(a)
        a[index] = 1
        snap.assert_unchanged(ignore=index)
        outside = (a == 0).sum()
        a[...] = 1
        assert f": {outside} of 270 " in failure("buffer-changed", snap.assert_unchanged, index)


def test_ignore_takes_several_indices_and_refuses_useless_ones(failure):
    a = np.zeros((4, 4))
    snap = Snapshot(a)
    a[0] = a[:, -1] = 1
    snap.assert_unchanged(ignore=[0, np.s_[:, -1]])
    failure("buffer-changed", snap.assert_unchanged, ignore=[])
    assert "covers all" in failure("nothing-checked", snap.assert_unchanged, ignore=np.s_[:])
    for wrong in (4, "halo", np.s_[0, 0, 0], True):
        with pytest.raises(IndexError, match="ignore="):
            snap.assert_unchanged(ignore=wrong)
    with pytest.raises(ValueError, match="digest=True takes no ignore="):
        Snapshot(a, digest=True).assert_unchanged(ignore=0)


def test_a_digest_names_the_block(failure):
    a = np.zeros((64, 128), order="F")
    snap = Snapshot(a, digest=True)
    a[3, 101] = 1
    assert failure("buffer-changed", snap.assert_unchanged).splitlines()[:2] == [
        "the buffer (float64, shape (64, 128)): 1 of 64 blocks changed",
        "  [0:64, 100:102]",
    ]


@pytest.mark.parametrize("view", [np.s_[:, :], np.s_[:, ::2]])
def test_no_comparison_allocates_like_the_array(view, failure):
    a = np.zeros((4096, 4096), "u1")[view]
    snap = Snapshot(a)
    tracemalloc.start()
    try:
        hashed = Snapshot(a, digest=True)
        snap.assert_unchanged()
        a[1:-1] = 1
        snap.assert_unchanged(ignore=np.s_[1:-1])
        failure("buffer-changed", snap.assert_unchanged, ignore=np.s_[2:-1])
        failure("buffer-changed", hashed.assert_unchanged)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < a.nbytes / 4


def test_a_snapshot_lets_its_buffer_be_resized_or_closed_and_says_so(failure):
    grown, mapping = bytearray(4), mmap.mmap(-1, 4)
    of_grown, of_mapping = Snapshot(grown), Snapshot(mapping)
    grown.append(0)
    mapping.close()
    assert "is now (uint8, shape (5,))" in failure("buffer-changed", of_grown.assert_unchanged)
    assert "closed" in failure("nothing-checked", of_mapping.assert_unchanged)
    with pytest.raises(ValueError, match="no indices to compare"):
        of_grown.diff()


class CudaArray:
    __cuda_array_interface__ = {"data": (0, False)}  # noqa: RUF012


class Tensor:
    """Like an exporter from before DLPack could copy between devices."""

    def __init__(self, device):
        self.array, self.device = np.zeros(3), device

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.device, 0


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (np.array([{}, 1]), "pointers to objects"),
        (np.zeros(2, [("a", "O")]), "pointers to objects"),
        (CudaArray(), "GPU array.*copy it to the host"),
        (Tensor(device=10), "GPU array"),
        ({1.0, 2.0}, "set is not a buffer"),
        (1.5, "float is not a buffer"),
        (np.zeros(3)[0], "copy of one item.*pass a slice"),
    ],
)
def test_what_cannot_be_checked_is_refused(wrong, reason):
    with pytest.raises(TypeError, match=reason):
        Snapshot(wrong)


def test_one_record_is_read_in_place(failure):
    records = np.zeros(2, "i4,f8")
    snap = Snapshot(records[0])
    records["f1"] = 1
    assert "1 of 1 item changed" in failure("buffer-changed", snap.assert_unchanged)


def test_a_tensor_on_the_host_is_read_in_place():
    tensor = Tensor(device=1)
    snap = Snapshot(tensor)
    tensor.array[1] = 1
    assert snap.diff().tolist() == [[1]]


def test_unchanged_reports_each_changed_buffer_by_name(buffers):
    left, middle, right = np.zeros(3), np.zeros(3), bytearray(3)
    with buffers.unchanged(left, middle, right):
        left += 0
    with pytest.raises(InvariantError) as caught, buffers.unchanged(left, middle, right):
        left[0] = right[2] = 1
    assert [finding.message.split()[0] for finding in caught.value.findings] == ["left", "right"]
    with pytest.raises(InvariantError, match="nothing-checked"), buffers.unchanged():
        pass
