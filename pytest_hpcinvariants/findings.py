"""What every check returns, and how it becomes an error or a warning."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

Severity = Literal["error", "warning"]

BUILT_IN_RULES = frozenset(
    {
        *("nothing-checked", "unreceived-message", "comm-sanity"),
        *("write-id", "padding", "non-finite", "one-of", "within", "length"),
        *("buffer-changed", "buffer-overrun", "unwritten", "stored-mismatch", "ranks-differ"),
        *("bandwidth-ceiling", "bandwidth-latency", "bandwidth-floor", "bandwidth-model"),
        *("bandwidth-volume", "bandwidth-claim"),
        *("phase-counts", "phase-structure", "phase-overlap", "phase-gap", "page-cache"),
        *("deadline-race", "deadlock", "nondeterministic", "uncontrolled"),
        *("buffer-in-flight", "buffer-overlap", "buffer-bounds", "type-mismatch"),
        *("order-mismatch", "collective-mismatch", "request-leak", "rma-conflict", "handle-leak"),
        *("rma-epoch", "file-conflict", "ready-send", "request-misuse"),
        *("mpi-error", "missing-finalize"),
    }
)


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
