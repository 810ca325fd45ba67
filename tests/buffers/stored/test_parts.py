import numpy as np
import pytest

from pytest_hpcinvariants.buffers.blocks import boxes_of_shape
from pytest_hpcinvariants.buffers.stored.parts import FieldPart

WHOLE = np.arange(1, 7 * 5 * 4 + 1).reshape(7, 5, 4)


@pytest.mark.parametrize(
    "index",
    [
        *(np.s_[2:5], np.s_[4:], np.s_[..., 1:3], np.s_[1::3, :, ::2], np.s_[5:99], np.s_[...]),
        *(np.s_[3], np.s_[:, 4, 1:], np.s_[6, 4, 3], np.s_[::-1], np.s_[5:0:-2, ::-3], np.s_[1:-1]),
        *(np.s_[-2:], np.s_[-1], [5, 0, 3], np.s_[:, [4, 4, 1]], range(2, 6), [-1, 2]),
        *(np.arange(7) % 3 == 0, np.ix_([6, 1], [0, 2, 3], [3, 0]), np.array([1, 2], "u1")),
    ],
    ids=str,
)
@pytest.mark.parametrize("slab_items", [3, 9, 45, 999])
def test_the_slabs_get_exactly_what_numpy_selects(index, slab_items):
    part = FieldPart(np.asarray(WHOLE[index]), index)
    part.place(WHOLE.shape)
    assembled, expected = np.zeros_like(WHOLE), np.zeros_like(WHOLE)
    expected[index] = WHOLE[index]
    for box in boxes_of_shape(WHOLE.shape, slab_items):
        if piece := part.inside(box):
            assembled[box][piece[0]] = piece[1]
    assert assembled.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("index", "reach"),
    [
        (np.s_[2:5], (5, 5, 4)),
        (np.s_[5:99], (7, 5, 4)),
        (np.s_[1::4, 2], (6, 3, 4)),
        (np.s_[5:0:-2, ::-1], (6, 5, 4)),
        (np.s_[:, [3, 1]], (7, 4, 4)),
    ],
)
def test_a_part_reaches_as_far_as_its_last_item(index, reach):
    assert FieldPart(WHOLE[index], index).reach() == reach


@pytest.mark.parametrize(
    ("index", "reason"),
    [
        (np.s_[0:2], r"selects shape \(2, 2\) .* has shape \(3, 2\)"),
        (np.s_[0:4], r"selects shape \(4, 2\)"),
        (np.s_[-3:], "give the global shape="),
        (np.s_[:, :, :], "no index that gives an array of 2 dimensions"),
        (np.s_[..., ...], "no index"),
        (np.s_[[0, 1, 2], [0, 1, 2]], "np.ix_"),
        (np.s_[0:3.0], "integer"),
        (np.s_[::0], "zero"),
        (np.s_[None, :], "not this NoneType"),
        ("rows", "not this str"),
    ],
    ids=str,
)
def test_an_index_that_does_not_fit_is_refused(index, reason):
    def fit():
        part = FieldPart(np.zeros((3, 2)), index)
        part.place(part.reach())

    with pytest.raises((TypeError, ValueError), match=reason):
        fit()
