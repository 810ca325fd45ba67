from pathlib import Path

import numpy as np
import pytest

from pytest_hpcinvariants.buffers.stored.updates import Proposal, Update, install


@pytest.fixture
def propose(tmp_path):
    def propose(value, is_satisfied=False, atol=None):
        contents = tmp_path / f"{value}.npy"
        np.save(contents, value)
        file = tmp_path / "golden" / "u.npy"
        return Proposal(str(file), "u", f"test_{value}", str(contents), is_satisfied, atol=atol)

    return propose


@pytest.mark.parametrize(("earlier", "is_agreed"), [(1.5, True), (0.5, False)])
def test_a_change_needs_the_consent_of_tests_that_the_old_file_satisfied(
    propose, earlier, is_agreed
):
    update, change = Update(), propose(2.0)
    assert update.add(propose(earlier, is_satisfied=True, atol=1), "a") is None
    assert list(update.changes(lambda test: False)) == []
    assert (update.add(change, "b") is None) == is_agreed
    assert list(update.changes(lambda test: False)) == [(change, is_agreed)]
    assert list(update.changes(lambda test: test == "a")) == [(change, False)]


def test_an_installation_that_fails_leaves_the_old_file_and_nothing_else(propose, monkeypatch):
    def interrupt(*paths):
        raise KeyboardInterrupt

    install(propose(1.0))
    file = Path(propose(2.0).file)
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        install(propose(2.0))
    assert list(file.parent.iterdir()) == [file]
    assert np.load(file) == 1.0
