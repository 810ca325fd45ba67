import numpy as np

from pytest_hpcinvariants.buffers.stored.plot import draw, largest_differences
from pytest_hpcinvariants.buffers.stored.whole import WholeResult
from pytest_hpcinvariants.buffers.tolerances import Tolerance


def test_one_item_of_a_large_field_still_shows():
    old = np.zeros((1024, 512))
    new = np.ma.array(old.copy())
    new[1001, 7], new[0, 0] = 0.5, np.ma.masked
    cells = largest_differences(old, new)
    assert np.argwhere(cells).tolist() == [[0, 0], [250, 3]]
    assert (cells[0, 0], cells[250, 3]) == (np.inf, 0.5)


def test_each_differing_field_of_one_or_two_dimensions_gets_a_panel(tmp_path):
    shapes = {"line": 5, "map": (3, 4), "slice": (3, 1, 4), "cube": (2, 2, 2)}
    files = [tmp_path / "stored.npz", tmp_path / "now.npz"]
    for file, value in zip(files, (0.0, np.nan), strict=True):
        state = {name: np.full(shape, value) for name, shape in shapes.items()}
        WholeResult({**state, "same": np.ones(2)}, "s", Tolerance()).save(file)
    titles = [axes.get_title() for axes in draw("s", *files, Tolerance()).axes]
    assert [title.split(":")[0] for title in titles if title] == [
        's["line"]',
        's["map"]',
        's["slice"]',
    ]
    assert draw("s", files[0], files[0], Tolerance()) is None
