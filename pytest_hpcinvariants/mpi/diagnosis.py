"""Words for ranks that died or stopped moving, in a length that does not grow with the world."""

from __future__ import annotations

import re
import signal
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from pytest_hpcinvariants.findings import Finding
from pytest_hpcinvariants.mpi.channel import Message
from pytest_hpcinvariants.mpi.stacks import format_stack, last_words
from pytest_hpcinvariants.units import format_size
from pytest_hpcinvariants.wording import format_ranks, plural

K = TypeVar("K", bound=Hashable)

MAX_GROUPS = 4
_LAST_LINES = 15
_LINE_CHARACTERS = 200
_MAX_STRAYS_SHOWN = 4
_CONTROL = re.compile(r"\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]")
_ABORT = re.compile(r"^Abort\((-?\d+)\) on node \d+(.*)", re.MULTILINE)
_PHASES = {
    "start": " while starting",
    "setup": " in a fixture's set-up",
    "teardown": " in a fixture's teardown",
    "exit": " at exit",
}


def group_ranks(values: Iterable[tuple[int, K]]) -> dict[K, list[int]]:
    """The ranks that share each value, in order of first appearance."""
    groups: dict[K, list[int]] = {}
    for rank, value in values:
        groups.setdefault(value, []).append(rank)
    return groups


def describe_deaths(ends: Mapping[int, Message], launcher_output: str) -> str:
    """`ends` holds keepers' messages in the order of arrival, so the first is the cause."""
    own = {rank: end for rank, end in ends.items() if died_by_itself(end)}
    launcher_says = quote_output("The launcher's output", launcher_output)
    if not own:
        return (
            "The launcher ended the job. The usual causes are MPI_Abort or a fatal MPI error in "
            "compiled code, a lost host, or the scheduler." + launcher_says
        )
    # An MPI library that loses a peer exits with a plain code, and its keeper may be quicker.
    in_order = sorted(
        own,
        key=lambda rank: last_words(own[rank]["stack"]) is None and (own[rank]["code"] or 0) > 0,
    )
    groups = group_ranks((rank, _death(own[rank])) for rank in in_order)
    paragraphs: list[str] = []
    for text, ranks in list(groups.items())[:MAX_GROUPS]:
        first = own[ranks[0]]
        output = quote_output(f"Last output of rank {ranks[0]}", first["stdout"] + first["stderr"])
        lead = "Perhaps as a result, " if paragraphs else ""
        paragraphs.append(f"{lead}{format_ranks(ranks)} {text}{output}")
    return "\n\n".join(paragraphs + _remainder(groups, "ended in other ways")) + (
        launcher_says if "MPI_ABORT" in launcher_says else ""
    )


def died_by_itself(end: Message) -> bool:
    return not end["by_launcher"] or shows_abort(end.get("stderr", ""))


def shows_abort(stderr: str) -> bool:
    """MPICH's MPI_Abort prints this, asks the launcher to end the job, and then *returns*."""
    return _ABORT.search(stderr) is not None


def abort_codes(stderr: str) -> list[int]:
    """The exit codes that the program gave to MPI_Abort. A fatal MPI error prints the line too."""
    aborts = _ABORT.findall(stderr)
    return [int(code) % 256 for code, rest in aborts if "application called MPI_Abort" in rest]


def describe_positions(statuses: Mapping[int, Message]) -> str:
    """Where each rank stood, equal stacks together."""
    groups = group_ranks((rank, _position(statuses[rank])) for rank in sorted(statuses))
    # The odd one out is the likeliest culprit, so it must not be the one that is cut.
    groups = dict(sorted(groups.items(), key=lambda group: len(group[1])))
    shown = sorted(list(groups.items())[:MAX_GROUPS], key=lambda group: group[1])
    paragraphs = [f"{format_ranks(ranks)} {text}" for text, ranks in shown]
    return "\n".join(paragraphs + _remainder(groups, "stood at other lines"))


def stray_finding(strays: Mapping[int, Sequence[Message]]) -> Finding:
    """`strays` maps each receiver to the messages that were left for it."""
    messages = [(receiver, stray) for receiver in sorted(strays) for stray in strays[receiver]]
    lines = [
        f"  rank {stray['source']} to rank {receiver} on {stray['comm']}: "
        f"tag {stray['tag']}, {format_size(stray['bytes'])}"
        for receiver, stray in messages[:_MAX_STRAYS_SHOWN]
    ]
    if len(messages) > len(lines):
        lines.append(f"  and {len(messages) - len(lines):,} more")
    return Finding(
        "unreceived-message",
        f"the test left {plural(len(messages), 'message')} that no rank received:\n"
        + "\n".join(lines)
        + "\nA later receive could get it by mistake. --hpc-sanitize shows the sending line.",
        ranks=tuple(
            sorted({r for receiver, stray in messages for r in (receiver, stray["source"])})
        ),
    )


def quote_output(title: str, output: str) -> str:
    lines = printable(output).strip().splitlines()[-_LAST_LINES:]
    quoted = "".join(f"\n  | {line[-_LINE_CHARACTERS:]}" for line in lines)
    return f"\n{title}:{quoted}" if lines else ""


def printable(text: str) -> str:
    """Binary output must not drive the terminal. Colour codes are left in."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    except ValueError:
        return f"was killed by signal {-code}"


def _death(end: Message) -> str:
    said = last_words(end["stack"])
    if said is not None and said.startswith("called"):
        how = said
    elif shows_abort(end["stderr"]):
        return "aborted the job from compiled code."  # it ran on, so its stack is of no use
    elif end["code"] is None:
        how = f"died ({said})" if said else "died"
    else:
        how = describe_exit(end["code"]).replace("was killed by", "died of")
    how += _PHASES.get(end["phase"], "")
    if stack := format_stack(end["stack"]):
        return f"{how}:\n{stack}"
    if end["code"] == -signal.SIGKILL:
        return f"{how}, which leaves no stack. The kernel sends it when memory runs out."
    return f"{how}."


def _position(status: Message) -> str:
    if status.get("phase") == "finished":
        return "had finished the test"
    if "stack" not in status:
        return "could not be reached"
    where = _PHASES.get(status["phase"], "")
    stack = format_stack(status["stack"])
    return f"stood{where} at:\n{stack}" if stack else f"stood{where} outside your Python code"


def _remainder(groups: Mapping[K, list[int]], what: str) -> list[str]:
    ranks = [rank for ranks in list(groups.values())[MAX_GROUPS:] for rank in ranks]
    return [f"{format_ranks(ranks)} {what}"] if ranks else []
