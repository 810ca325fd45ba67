"""Saves the picture of one ceiling's transfers into the folder of `--hpc-plots`."""

from __future__ import annotations

import hashlib
import re
import warnings

import pytest

from pytest_hpcinvariants.bandwidth.bounds import CeilingReport, add_note
from pytest_hpcinvariants.bandwidth.recording import Recording
from pytest_hpcinvariants.plugins.bandwidth.keys import PLOTS
from pytest_hpcinvariants.plugins.ranks import WORLD


def save_plot(item: pytest.Item, name: str, recording: Recording, report: CeilingReport) -> None:
    """If plots were asked for and a limit was checked, save one and name it under the findings."""
    folder = item.config.stash.get(PLOTS, None)
    if folder is None or recording.ceiling is None or report.window is None:
        return
    from pytest_hpcinvariants.bandwidth.plot import draw

    world = item.config.stash.get(WORLD, None)
    title = " ".join(filter(None, [item.nodeid, name, f"rank {world.rank}" if world else ""]))
    # Test ids hold anything, so the name is cleaned, and a digest keeps it unique.
    digest = hashlib.sha256(title.encode(errors="replace")).hexdigest()[:8]
    stem = re.sub(r"[^A-Za-z0-9_=]+", "-", title)[-120:].strip("-")
    path = folder / f"{stem}-{digest}.png"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as a letter that the font lacks.
            draw(title, recording.ceiling, recording.transfers, report).savefig(path, dpi=100)
    except OSError as error:
        note = f"could not be saved: {error}"
        warnings.warn(pytest.PytestWarning(f"--hpc-plots: a plot {note}"), stacklevel=1)
    else:
        note = str(path)
    add_note(report, f"Plot: {note}")
