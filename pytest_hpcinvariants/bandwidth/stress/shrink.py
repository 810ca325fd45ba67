"""Makes a failing workload short, and its numbers round."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_hpcinvariants.bandwidth.stress.driver import Workload


def simpler(workload: Workload) -> Iterator[Workload]:
    """Candidates, the boldest first. Each is strictly simpler, so repeating this ends.

    Sizes are not made small: an escape of gigabytes is easier to believe than one of two bytes.
    """
    for candidate in _candidates(workload):
        if candidate and _complexity(candidate) < _complexity(workload):
            yield candidate


def _candidates(workload: Workload) -> Iterator[Workload]:
    count = len(workload)
    # Often it is the number of transfers that matters, and bisection finds it in few runs.
    for power in reversed(range(count.bit_length())):
        yield workload[: -(2**power)]
    length = count // 2
    while length:
        # From the back, since a transfer seldom affects those before it.
        for first in reversed(range(0, count, length)):
            yield workload[:first] + workload[first + length :]
        length //= 2
    # Fewer and larger, for an escape that must outgrow a burst.
    for step in (count, count // 2, 2):
        groups = [workload[i : i + step] for i in range(0, count, max(step, 1))]
        yield [(group[0][0], sum(size for _, size in group)) for group in groups if group]
    if count > 1:
        yield [(at, size * count // (count - 1)) for at, size in workload[:-1]]

    yield [(0.0, size) for _, size in workload]
    yield [(at - workload[0][0], size) for at, size in workload]
    for digits in (1, 2, 3, 6):
        yield [(at, round(_rounded(size, digits))) for at, size in workload]
        yield [(_rounded(at, digits), size) for at, size in workload]


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _complexity(workload: Workload) -> tuple[int, int]:
    figures = (f"{value:.14e}".partition("e")[0] for transfer in workload for value in transfer)
    return len(workload), sum(len(figure.rstrip("0.")) for figure in figures)
