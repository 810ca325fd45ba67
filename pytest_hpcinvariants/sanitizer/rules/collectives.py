"""The rule that all ranks of a communicator make the same collective call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.sanitizer.rules.messages import order_mismatch, types_differ
from pytest_hpcinvariants.sanitizer.rules.wording import describe, finding
from pytest_hpcinvariants.sanitizer.state.records import Call, Collective
from pytest_hpcinvariants.wording import format_ranks


def mismatch(parts: Sequence[Collective], comm_name: str) -> Finding | None:
    """`parts` is in the order of the communicator's ranks."""
    name = parts[0].name

    def disagreement(what: str, sides: Iterable[tuple[Call, str]], advice: str) -> Finding:
        if failed := [part.call.rank for part in parts if part.after_failure]:
            advice = f"The likely cause: {format_ranks(failed)} had already failed."
        headline = f"the ranks of {comm_name} disagree on {what}"
        return finding("collective-mismatch", headline, sides, advice)

    if any(part.name != name for part in parts):
        return disagreement(
            "which collective comes next",
            [(part.call, "") for part in parts],
            "Every rank must make the same collective calls in the same order. Look for one "
            "under a condition, or in a loop, that differs between ranks.",
        )
    for field in ("root", "op"):
        if len({getattr(part, field) for part in parts}) > 1:
            return disagreement(
                f"the {field} of {name}",
                [(part.call, f"has {field}={getattr(part, field)}") for part in parts],
                f"Every rank must give the same {field}.",
            )
    receivers = _distinct(parts, "received", "sent")
    for source in _distinct(parts, "sent", "received"):
        for to in receivers:
            sender, receiver = parts[source], parts[to]
            sent, wanted = sender.sent, receiver.received
            assert sent is not None
            assert wanted is not None
            is_type = types_differ(sent, wanted, to, source)
            if is_type or sent.nbytes(to) != wanted.nbytes(source):
                return disagreement(
                    f"the {'type' if is_type else 'count'} in {name}",
                    [
                        (sender.call, f"sends {describe(sent, to)} to rank {receiver.call.rank}"),
                        (receiver.call, f"expects {describe(wanted, source)} from it"),
                    ],
                    "In a collective, each rank must expect exactly what is sent to it.",
                )
            if wrong_order := order_mismatch(sender.call, sent, receiver.call, wanted):
                return wrong_order
    return None


def _distinct(parts: Sequence[Collective], side: str, other_side: str) -> list[int]:
    """The ranks that have this side, less repeats where the other side treats all ranks alike."""
    others = filter(None, (getattr(part, other_side) for part in parts))
    is_uniform = all(isinstance(payload.count_, int) for payload in others)
    ranks: dict[object, int] = {}
    for rank, part in enumerate(parts):
        if (payload := getattr(part, side)) is not None:
            ranks.setdefault(payload if is_uniform else rank, rank)
    return list(ranks.values())
