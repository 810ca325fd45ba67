"""Holds back new golden files until the whole run has agreed on them.

During an update no test touches a golden file. It saves its result as a *candidate* beside the
folder of golden files, and makes a `Proposal`. One `Update`, in the pytest that the user started,
compares the proposals for each file, and moves the agreed candidates into place at the end.
"""

from __future__ import annotations

import dataclasses
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_hpcinvariants.buffers.containers.changes import changes_between, describe_changes
from pytest_hpcinvariants.buffers.stored import formats
from pytest_hpcinvariants.buffers.tolerances import Tolerance


@dataclasses.dataclass
class Proposal:
    """What one call of `assert_stored` wants a file to hold. Its fields are plain JSON."""

    #: The golden file.
    file: str
    #: The name given to `assert_stored`.
    name: str
    #: The test that made it, and its rank, in words.
    author: str
    #: A file with the result: a candidate, or the golden file if not one bit differs.
    contents: str
    #: True if the golden file will do as it is.
    is_satisfied: bool
    rtol: float | None = None
    atol: float | None = None


@dataclasses.dataclass
class _Ballot:
    """The proposals for one file."""

    #: The first that wants the file changed. All the others must accept its contents.
    change: Proposal | None = None
    #: Those that are content with the old file, until one is not.
    satisfied: list[Proposal] = dataclasses.field(default_factory=list)
    tests: set[str] = dataclasses.field(default_factory=set)
    is_disputed: bool = False


class Update:
    """All the proposals of one run."""

    def __init__(self) -> None:
        self._ballots: dict[Path, _Ballot] = {}

    def add(self, proposal: Proposal, test: str) -> str | None:
        """Take a test's proposal. If it and an earlier one disagree, say how."""
        ballot = self._ballots.setdefault(Path(proposal.file).with_suffix(""), _Ballot())
        ballot.tests.add(test)
        if ballot.change is not None:
            pairs = [(ballot.change, proposal)]
        elif proposal.is_satisfied:
            ballot.satisfied.append(proposal)
            return None
        else:
            ballot.change = proposal
            pairs = [(proposal, earlier) for earlier in ballot.satisfied]
        dispute = next(filter(None, (_dispute(*pair) for pair in pairs)), None)
        ballot.is_disputed |= dispute is not None
        return dispute

    def changes(self, has_failed: Callable[[str], bool]) -> Iterator[tuple[Proposal, bool]]:
        """Each change that was proposed, and whether the run agrees on it."""
        for ballot in self._ballots.values():
            if ballot.change is not None:
                yield (
                    ballot.change,
                    not ballot.is_disputed and not any(map(has_failed, ballot.tests)),
                )


def install(proposal: Proposal) -> None:
    """Replace the golden file by the candidate, in one step."""
    file = Path(proposal.file)
    file.parent.mkdir(parents=True, exist_ok=True)
    # Only a rename within one file system is atomic, and the folder may be a link to another.
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        shutil.move(proposal.contents, partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    formats.other_format(file).unlink(missing_ok=True)


def _dispute(change: Proposal, other: Proposal) -> str | None:
    """Why `other` would fail against the file that `change` asks for, or None if it would pass."""
    try:
        wanted, given = formats.load(Path(change.contents)), formats.load(Path(other.contents))
    except (FileNotFoundError, formats.DamagedFileError) as error:
        return f"{change.name!r} was not written, since a result for it was lost: {error}"
    changes = changes_between(wanted, given, Tolerance(other.rtol, other.atol))
    if not changes:
        return None
    return (
        f"{change.name!r} is one file, but {change.author} and {other.author} gave it different "
        f"arrays, so it stays as it was.\n\n{describe_changes(change.name, changes)}"
    )
