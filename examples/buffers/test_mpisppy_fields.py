"""Sweeps the live buffers of mpi-sppy while it solves its farmer problem on 3 ranks.

Needs `pip install mpi-sppy highspy`. Written for mpi-sppy 0.14.
"""

import contextlib
import importlib.util
import runpy
import sys

import numpy as np
import pytest

from pytest_hpcinvariants.buffers import Layout, rules

pytestmark = [
    pytest.mark.mpi(n=3, isolate=True),
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["mpisppy", "highspy"])),
        reason="needs mpi-sppy and highspy",
    ),
]

# The reduced-costs spoke is the one that publishes bounds on the nonants.
FARMER = """generic_cylinders --module-name mpisppy.tests.examples.farmer --num-scens 3
    --solver-name highs --max-iterations 5 --default-rho 1 --reduced-costs --xhatshuffle"""
CROPS = 3
ON_THE_FARM = rules.within(lower=-1e-6, upper=500 + 1e-6)  # Acres, to the solver's tolerance.


def layout_of(field, name, size, upper_bounds):
    """What one field may hold. `upper_bounds` is the live data of that field, if there is one."""
    kinds = {
        "SHUTDOWN": {"rules": [rules.one_of(1.0)]},
        "NONANTS_VALS": {"rules": [rules.length(multiple_of=CROPS), ON_THE_FARM]},
        "NONANT_LOWER_BOUNDS": {"allow_inf": True, "rules": [rules.within(upper=upper_bounds)]},
        "NONANT_UPPER_BOUNDS": {"allow_inf": True, "rules": [rules.within(lower=0)]},
        "OBJECTIVE_INNER_BOUND": {"rules": [one_number]},
        "OBJECTIVE_OUTER_BOUND": {"rules": [one_number]},
        "BEST_XHAT": {"rules": [rules.length(multiple_of=CROPS + 1)]},  # A plan and its cost.
    }
    # Of the other fields, only the write id and the padding are checked.
    options = kinds.get(field.name, {"allow_nan": True, "allow_inf": True})
    return Layout(name=f"{field.name} ({name})", size=size, write_id=True, pad_to=8, **options)


def one_number(data, write_id):
    return None if len(data) == 1 else f"a bound is one number, not {len(data)}"


def watches(spcomm, buffers):
    """A watch on each buffer that this rank sends or receives, and on its part of the window."""
    from mpisppy.cylinders.spwindow import Field

    sent = {(field, None): buffer for field, buffer in spcomm.send_buffers.items()}
    every = sent | spcomm.receive_buffers
    for (field, origin), buffer in every.items():
        upper = every.get((Field.NONANT_UPPER_BOUNDS, origin))
        about = (buffer.data_len(), upper.value_array() if upper else np.inf)
        raw = buffer.window_array()
        if origin is not None:
            yield buffers.watch(raw, layout_of(field, f"from {origin}", *about), min_id=buffer.id)
            continue
        start = spcomm.window.buffer_layout[field][0]
        published = spcomm.window.buff[start : start + len(raw)]
        for name, memory in [("to send", raw), ("in the window", published)]:
            yield buffers.watch(memory, layout_of(field, name, *about), expected_id=buffer.id)


@pytest.fixture
def solve(buffers, monkeypatch, tmp_path):
    """Runs the farmer problem with every buffer watched for as long as its window lives."""
    monkeypatch.chdir(tmp_path)  # Importing mpi-sppy opens log files in the working folder.
    from mpisppy.cylinders.spcommunicator import SPCommunicator

    make_windows, free_windows = SPCommunicator.make_windows, SPCommunicator.free_windows

    def solve(meddle=lambda spcomm: None):
        watching = contextlib.ExitStack()

        def make_and_watch(spcomm):
            make_windows(spcomm)
            for watch in watches(spcomm, buffers):
                watching.enter_context(watch)
            meddle(spcomm)

        def sweep_and_free(spcomm):
            watching.close()
            free_windows(spcomm)

        monkeypatch.setattr(SPCommunicator, "make_windows", make_and_watch)
        monkeypatch.setattr(SPCommunicator, "free_windows", sweep_and_free)
        monkeypatch.setattr(sys, "argv", FARMER.split())
        return runpy.run_module("mpisppy.generic_cylinders", run_name="__main__")["wheel"]

    return solve


def test_a_healthy_run_has_no_findings(solve):
    wheel = solve()
    if wheel.on_hub():
        assert wheel.BestOuterBound <= wheel.BestInnerBound


@pytest.mark.xfail(strict=True, reason="a stray Put raises the shutdown flag")
def test_a_shutdown_that_nobody_sent(solve, monkeypatch):
    from mpisppy.cylinders.hub import Hub

    def stray_put(spcomm):
        """Displacement 0 of the hub's window is its shutdown flag."""
        if spcomm.global_rank == 1:
            window = spcomm.window.window
            one = np.ones(1)
            window.Lock(0)
            window.Put(one, target_rank=0)
            window.Unlock(0)

    # The hub never sends the real flag here, which would overwrite the evidence.
    monkeypatch.setattr(Hub, "send_terminate", lambda hub: None)
    solve(meddle=stray_put)
