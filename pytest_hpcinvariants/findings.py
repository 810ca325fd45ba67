"""What every check returns, and how it becomes an error or a warning."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, Literal

Severity = Literal["error", "warning"]

BUILT_IN_RULES = frozenset(
    {
        *("nothing-checked", "unreceived-message", "comm-sanity"),
        *("write-id", "padding", "non-finite", "one-of", "within", "length"),
        *("buffer-changed", "buffer-overrun", "unwritten", "stored-mismatch", "ranks-differ"),
        *("bandwidth-ceiling", "bandwidth-latency", "bandwidth-floor", "bandwidth-model"),
        *("phase-counts", "phase-structure", "phase-overlap", "phase-gap", "page-cache"),
        *("deadline-race", "deadlock", "nondeterministic", "uncontrolled"),
        *("buffer-in-flight", "buffer-overlap", "buffer-bounds", "type-mismatch"),
        *("order-mismatch", "collective-mismatch", "request-leak", "rma-conflict", "handle-leak"),
    }
)

_PACKAGE_FOLDER = __file__.rpartition(os.sep)[0] + os.sep
_RUNNER_FILE = re.compile(r"-packages/(_?pytest|pluggy|xdist|execnet|anyio/pytest_plugin)[^/]*[/.]")
_MAX_RANK_RANGES = 8

# Not a context variable: threads that a test starts must see it too.
_ignored_rules: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Finding:
    """One broken invariant. `location` is the user's "file:line", where that is known."""

    rule: str
    message: str
    severity: Severity = "error"
    ranks: tuple[int, ...] = ()
    location: str | None = None

    def __str__(self) -> str:
        text = f"[{self.rule}] {self.message}"
        if self.location is None or self.location in self.message:
            return text
        return f"{text}\n  at {self.location}"


@dataclasses.dataclass
class Report:
    """The findings of one check."""

    findings: list[Finding] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """True if no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def raise_for_errors(self) -> None:
        """Raise `InvariantError` for the errors whose rules the running test does not ignore."""
        errors = [f for f in self.findings if f.severity == "error" and not is_ignored(f.rule)]
        if errors:
            raise InvariantError(errors)

    def __bool__(self) -> bool:
        # Otherwise `assert report` could never fail.
        return self.ok

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.findings)) or "no findings"


class InvariantError(AssertionError):
    """An invariant was broken. `findings` holds the details."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__(self.findings)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.findings))


class InvariantWarning(RuntimeWarning):
    """A finding that does not fail the test."""


# Tracebacks and warning filters should show the names that users import.
InvariantError.__module__ = InvariantWarning.__module__ = "pytest_hpcinvariants"


def finding_to_json(finding: Finding) -> dict[str, Any]:
    return {**dataclasses.asdict(finding), "ranks": list(finding.ranks)}


def finding_from_json(fields: Mapping[str, Any]) -> Finding:
    return Finding(**{**fields, "ranks": tuple(fields["ranks"])})


@contextlib.contextmanager
def ignoring(rules: Iterable[str]) -> Iterator[None]:
    """Silence exactly these rules inside the block."""
    global _ignored_rules
    before, _ignored_rules = _ignored_rules, frozenset(rules)
    try:
        yield
    finally:
        _ignored_rules = before


def is_ignored(rule: str) -> bool:
    return rule in _ignored_rules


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


def is_our_file(filename: str) -> bool:
    return filename.startswith(_PACKAGE_FOLDER)


def is_stdlib_file(filename: str) -> bool:
    if filename.startswith("<frozen "):
        return True
    return filename.startswith(_stdlib_folder()) and "-packages" + os.sep not in filename


def is_runner_file(filename: str) -> bool:
    """True for code that runs tests: ours, pytest's, its plugins' and the standard library's."""
    return is_our_file(filename) or is_stdlib_file(filename) or bool(_RUNNER_FILE.search(filename))


@functools.cache
def _stdlib_folder() -> str:
    return sysconfig.get_path("stdlib") + os.sep


def format_location(filename: str, line: int | None) -> str:
    """Give "file:line", relative to the working folder if the file lies inside it."""
    with contextlib.suppress(OSError):
        filename = filename.removeprefix(os.getcwd() + os.sep)  # noqa: PTH109 (a hot path)
    return f"{filename}:{line}"


def user_frame() -> FrameType | None:
    """The nearest calling frame that is neither ours nor the standard library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if not (is_our_file(filename) or is_stdlib_file(filename)):
            break
        frame = frame.f_back
    return frame


def user_location() -> str | None:
    """The "file:line" from which the user's code called us."""
    frame = user_frame()
    return format_location(frame.f_code.co_filename, frame.f_lineno) if frame else None
