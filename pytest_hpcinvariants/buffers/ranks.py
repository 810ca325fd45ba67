"""Checks that every rank holds the same array."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from pytest_hpcinvariants.buffers.blocks import Tolerance, boxes, cut, digest
from pytest_hpcinvariants.buffers.differences import Differences, describe, name_of
from pytest_hpcinvariants.buffers.memory import Array, as_values
from pytest_hpcinvariants.findings import Finding, Report
from pytest_hpcinvariants.frames import user_location
from pytest_hpcinvariants.wording import format_ranks, plural

if TYPE_CHECKING:
    from mpi4py import MPI

__tracebackhide__ = True

_MAX_GROUPS = 3
Key = TypeVar("Key")


class _Summary(NamedTuple):
    """All that a rank sends while the ranks agree."""

    form: str = ""
    digest: bytes = b""
    description: str = ""
    refusal: tuple[type[Exception], str] | None = None


def check_same_on_all_ranks(values: Any, comm: MPI.Intracomm, tolerance: Tolerance) -> Report:
    """A collective. Every branch depends only on gathered data, so all ranks take the same."""
    try:
        array = as_values(values)
        tolerance.validate(array.dtype)
        mine = _Summary(f"{array.dtype} {array.shape}", digest(array), describe(array))
    except (TypeError, ValueError) as error:
        # Raising now would leave the other ranks waiting.
        kind = TypeError if isinstance(error, TypeError) else ValueError
        mine = _Summary(refusal=(kind, str(error)))
    summaries: list[_Summary] = comm.allgather(mine)

    if refusals := _group((rank, s.refusal) for rank, s in enumerate(summaries) if s.refusal):
        (refused_as, reason), ranks = next(iter(refusals.items()))
        raise refused_as(f"on {format_ranks(ranks)}: {reason}")
    usual, *others = _group(enumerate(summaries)).values()
    if not others:
        return Report()

    usual_form, *other_forms = _group((rank, s.form) for rank, s in enumerate(summaries)).values()
    if other_forms:
        odd = {rank: summaries[rank].description for ranks in other_forms for rank in ranks}
        text = (
            f"({summaries[usual_form[0]].description}, on {format_ranks(usual_form)}) "
            f"has another dtype or shape on {format_ranks(odd)}\n"
            + _list_groups(odd, lambda ranks, form: f"  {ranks}: {form}", "\n")
        )
    else:
        reference, odd = _find_odd_ranks(array, comm, usual[0], tolerance)
        if not odd:
            return Report()
        agreeing = format_ranks(rank for rank in range(len(summaries)) if rank not in odd)
        text = f"({mine.description}) on {format_ranks(odd)} differs {tolerance} from {agreeing}\n"
        text += _list_groups(
            odd, lambda ranks, details: f"rank {reference} -> {ranks}: {details}", "\n\n"
        )
    message = f"{name_of(values)} {text}"
    return Report([Finding("ranks-differ", message, "error", tuple(sorted(odd)), user_location())])


def _find_odd_ranks(
    array: Array, comm: MPI.Intracomm, reference: int, tolerance: Tolerance
) -> tuple[int, dict[int, str]]:
    """The rank to compare with, and how each odd rank differs from it."""
    odd = _compare_with(array, comm, reference, tolerance)
    # Under a tolerance no two hashes need agree, so the reference may be the odd one itself.
    if 2 * len(odd) > comm.Get_size():
        second_opinion = _compare_with(array, comm, min(odd), tolerance)
        if 0 < len(second_opinion) < len(odd):
            return min(odd), second_opinion
    return reference, odd


def _compare_with(
    array: Array, comm: MPI.Intracomm, reference: int, tolerance: Tolerance
) -> dict[int, str]:
    found = Differences(array.shape, tolerance)
    for box in boxes(array):
        block = cut(array, box)
        theirs = block.copy(order="C")
        comm.Bcast(theirs.reshape(-1).view(np.uint8), root=reference)
        found.add(box, tolerance.exceeded(theirs, block), theirs, block)
    mine = found.count and f"{found.share}, first at {found.first_index}\n{found.details()}"
    return {rank: details for rank, details in enumerate(comm.allgather(mine)) if details}


def _group(keys_by_rank: Iterable[tuple[int, Key]]) -> dict[Key, list[int]]:
    """The ranks of each key: the largest group first, and of equal ones that of the lowest rank."""
    groups: dict[Key, list[int]] = {}
    for rank, key in keys_by_rank:
        groups.setdefault(key, []).append(rank)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _list_groups(odd: dict[int, str], entry: Callable[[str, str], str], separator: str) -> str:
    groups = list(_group(odd.items()).items())
    entries = [entry(format_ranks(ranks), text) for text, ranks in groups[:_MAX_GROUPS]]
    if left_out := sum(len(ranks) for _, ranks in groups[_MAX_GROUPS:]):
        entries.append(f"... and {plural(left_out, 'more rank')}")
    return "\n" + separator.join(entries)
