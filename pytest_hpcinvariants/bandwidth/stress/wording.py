"""Words what a stress search adds to its findings, with workloads as Python source."""

from __future__ import annotations

import itertools

from pytest_hpcinvariants.bandwidth.stress.driver import Workload
from pytest_hpcinvariants.wording import plural

FLOOR_NOT_JUDGED = (
    "the floor could not be judged, since the model did not get through the workload that "
    "saturates the link: give max_size= to make its transfers smaller"
)
MAY_BE_DROPS = "Some transfers ended as they arrived. If the model dropped those, give drops=True."


def how_to_replay(workload: Workload, drops: bool) -> str:
    """The closing lines of a failure, ready for a regression test."""
    return (
        f"\nTo run just this workload of {plural(len(workload), 'transfer')}, "
        "each (arrival time, bytes):\n\n"
        f"    bandwidth.stress(model, {'drops=True, ' * drops}workload={_as_source(workload)})"
    )


def both_escapes(largest: str, workload: Workload, smallest: str) -> str:
    """The message of the largest escape, which `workload` gave, and then that of the smallest."""
    source = _as_source(workload)
    given = f"the workload {source}" if "\n" not in source else plural(len(workload), "transfer")
    return (
        f"{largest}\n\nThat is the largest escape found, under {given}.\n"
        f"The smallest is easier to follow:\n\n{smallest}"
    )


def bounded(run: int, left_out: int, budgets: tuple[int, int], too_dear: list[Workload]) -> str:
    """Why a search did not try everything. `budgets` are the events for one workload and all."""
    message = (
        f"the stress search was bounded: it ran {plural(run, 'workload')} to the end and left out "
        f"{left_out:,}. The model gets {budgets[0]:,} events for one workload and {budgets[1]:,} "
        "in all; if it works in small steps, give max_size= to keep the transfers small."
    )
    if too_dear:
        source = _as_source(too_dear[0])
        message += f" It needs more for this workload, or never completes it: {source}"
    return message


def _as_source(workload: Workload) -> str:
    """A Python expression, with long runs of one transfer written as products."""
    parts = []
    for (at, size), run in itertools.groupby(workload):
        text, count = f"({at!r}, {size:_})", len(list(run))
        parts += [f"*[{text}] * {count}"] if count > 3 else [text] * count
    lines = (", ".join(parts[i : i + 3]) for i in range(0, len(parts), 3))
    return "[" + ",\n        ".join(lines) + "]"
