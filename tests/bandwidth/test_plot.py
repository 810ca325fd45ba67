import pytest

from pytest_hpcinvariants.bandwidth import Ceiling, Transfers

pytest.importorskip("matplotlib")


def test_the_plot_shows_the_bytes_the_ceiling_and_the_worst_window():
    from pytest_hpcinvariants.bandwidth.plot import draw

    ceiling = Ceiling(100, latency=0.5)
    transfers = Transfers([10, 14, 14], [13, 15, 16], [100, 100, 200])
    whole, zoom = draw("title", ceiling, transfers, ceiling.check(transfers)).axes
    assert whole.lines[0].get_xydata().tolist() == [[0, 0], [3, 100], [5, 200], [6, 400]]
    assert zoom.lines[0].get_xydata().tolist() == [[4, 0], [5, 100], [6, 300]]
    assert zoom.lines[1].get_xydata().tolist()[-2:] == [[4.5, 0], [6, 150]]
    [window] = whole.patches
    corners = window.get_patch_transform().transform(window.get_path().vertices)
    assert set(corners[:, 0]) == {4, 6}


def test_a_window_that_is_the_whole_run_is_drawn_as_its_transfers():
    from pytest_hpcinvariants.bandwidth.plot import draw

    ceiling, transfers = Ceiling(100), Transfers([0, 1], [2, 2], [200, 300])
    _, window = draw("title", ceiling, transfers, ceiling.check(transfers)).axes
    [bars] = window.containers
    assert [(bar.get_x(), bar.get_width()) for bar in bars] == [(0, 2), (1, 1)]
    assert window.lines[0].get_xdata().tolist() == [2, 5]
