import io
import pickle
from pathlib import Path

import numpy as np
import pytest

from pytest_hpcinvariants.buffers import stored
from pytest_hpcinvariants.buffers.blocks import Tolerance

BITWISE = Tolerance()
MODULE = Path("/project/tests/test_heat.py")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "folder" / "u.npy"


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def test_file_names_are_a_format_that_never_changes():
    def name(*arguments):
        return str(stored.stored_path(MODULE, *arguments).relative_to(MODULE.parent))

    assert (
        name("test_step", "u", None) == "hpc_snapshots/test_heat/test_step.u.d73b18b6e2a68d23.npy"
    )
    assert name("TestPlate::test_step[0.5-\N{GREEK SMALL LETTER MU}]", "after 10", (4, 2)) == (
        "hpc_snapshots/test_heat/TestPlate-test_step-0-5.after-10.4d923e9b891f5bb0.n4-rank2.npy"
    )


def test_no_id_escapes_the_folder_or_collides_even_without_case():
    texts = ["a", "A", "a/b", "a-b", "../../x", "/etc", "..", "", "\0", "\udc80", "con", "é"]
    texts += ["x" * 999, "x" * 999 + "y", "a.n2-rank0"]
    places = [None, (2, 0), (2, 1), (4, 1)]
    paths = [stored.stored_path(MODULE, t, n, p) for t in texts for n in texts for p in places]
    assert len({str(path).casefold() for path in paths}) == len(paths)
    assert {path.parent for path in paths} == {MODULE.parent / "hpc_snapshots" / "test_heat"}
    assert all(path.name.isascii() and len(path.name) < 143 for path in paths)


@pytest.mark.parametrize(
    "array",
    [
        np.array(1.5),
        np.zeros((0, 3)),
        np.array([np.nan, -0.0], ">f4"),
        np.arange(24).reshape(4, 6).T,
        np.arange(24).reshape(4, 6)[::-1, ::2],
        np.ones(3, "g"),
        np.ones(3, np.dtype("u1,f8", align=True)),
        np.ones(2, [(f"field_{i}", "u1") for i in range(999)]),
    ],
)
def test_what_is_written_matches_and_is_not_written_again(path, array):
    assert stored.mismatch(path, array, BITWISE) == "has no stored file"
    assert stored.update(path, array, BITWISE)[0]
    assert stored.mismatch(path, array, BITWISE) is None
    assert not stored.update(path, array, BITWISE)[0]
    assert list(path.parent.iterdir()) == [path]
    assert np.load(path, max_header_size=10**6).shape == array.shape


def test_a_file_from_a_machine_of_the_other_byte_order_matches(path):
    stored.update(path, np.array([1.0, np.nan], ">f8"), BITWISE)
    assert stored.mismatch(path, np.array([1.0, np.nan], "<f8"), BITWISE) is None
    assert "[0]  1.0  ->  2.0" in stored.mismatch(path, np.array([2.0, np.nan], "<f8"), BITWISE)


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
    path.parent.mkdir()
    path.write_bytes(contents)
    assert reason in stored.mismatch(path, np.zeros(4), Tolerance(rtol=1.0))
    assert path.read_bytes() == contents
    stored.update(path, np.zeros(4), BITWISE)
    assert stored.mismatch(path, np.zeros(4), BITWISE) is None


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    stored.update(path, np.zeros(4), BITWISE)
    monkeypatch.setattr(stored.os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        stored.update(path, np.ones(4), BITWISE)
    assert list(path.parent.iterdir()) == [path]
    assert np.load(path).tolist() == [0] * 4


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
        stored.update(path, np.full(shape, old), BITWISE)
        assert (stored.mismatch(path, np.full(shape, new), tolerance) is None) == matches


def test_bad_arguments_are_refused(buffers):
    with pytest.raises(ValueError, match="rtol=-1"):
        buffers.assert_stored([1.0], "u", rtol=-1)
    with pytest.raises(ValueError, match="atol=inf"):
        buffers.assert_stored([1.0], "u", atol=np.inf)
    with pytest.raises(TypeError, match="apply to numbers"):
        buffers.assert_stored(np.array(["a"]), "u", rtol=0.1)
    with pytest.raises(TypeError, match="array comes first"):
        buffers.assert_stored("u", np.zeros(2))


def test_only_the_flag_writes_and_a_later_change_fails(outcomes, pytester, monkeypatch):
    source = """
        import os, numpy as np, pytest
        DRIFT = float(os.environ.get("DRIFT", 0))

        @pytest.mark.parametrize("case", ["a", "A", "../b"])
        def test_exact(buffers, case):
            buffers.assert_stored([ord(case[0]), 1 + DRIFT], "u")

        def test_close(buffers):
            buffers.assert_stored(1 + DRIFT, "u", rtol=1e-6)
            buffers.assert_stored(1 + DRIFT, "v", rtol=1e-12)

        def test_one_name_twice(buffers):
            buffers.assert_stored(1.0, "u")
            buffers.assert_stored(2.0, "u")
    """
    for kind, text in outcomes(source).values():
        assert kind == "failure"
        assert "has no stored file" in text
        assert "--hpc-update-snapshots" in text
    assert not (pytester.path / "hpc_snapshots").exists()

    updated = outcomes(source, "--hpc-update-snapshots")
    assert "gave it different arrays" in updated.pop("test_one_name_twice").text
    assert {outcome.kind for outcome in updated.values()} == {"passed"}
    assert len(list(pytester.path.glob("hpc_snapshots/test_it/*.npy"))) == 6

    monkeypatch.setenv("DRIFT", "1e-9")
    drifted = outcomes(source)
    assert "'u' (float64, shape (2,)) differs bitwise in 1 of 2" in drifted["test_exact[A]"].text
    assert "[1]  1.0  ->  1.000000001" in drifted["test_exact[A]"].text
    assert "'v' (float64, shape ()) differs by more than rtol=1e-12" in drifted["test_close"].text
    assert "largest difference: 1e-09 absolute" in drifted["test_close"].text
