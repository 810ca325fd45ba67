"""Phrases that the messages of all families share."""

from __future__ import annotations

from collections.abc import Iterable

_MAX_RANK_RANGES = 8


def plural(count: int, noun: str) -> str:
    """Give "1 rank" or "2,000 ranks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_ranks(ranks: Iterable[int]) -> str:
    """Name ranks as "rank 2" or "ranks 0-1,3", in a length that does not grow with the world."""
    ordered = sorted(set(ranks))
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    names = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    if len(names) > _MAX_RANK_RANGES:
        return f"ranks {','.join(names[:4])},...,{names[-1]} ({len(ordered)} ranks)"
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {','.join(names)}"
