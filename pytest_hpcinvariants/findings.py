"""What every check returns, and how it becomes an error or a warning.

A check gives a `Report` of `Finding`s, each of which names the rule that was broken. Nothing here
knows pytest: `plugins/checks.py` puts the findings on a test's result.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

Severity = Literal["error", "warning"]

# Each has a row in docs/reference.md, and a test compares the two.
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
        *("invalid-argument", "mpi-error", "missing-finalize"),
    }
)


# Not a context variable: threads that a test starts must see it too.
_ignored_rules: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Finding:
    """One broken invariant: the id of its `rule`, and a `message` that explains it.

    An "error" fails the test, and a "warning" does not. `ranks` are the ranks concerned, and
    `location` is the user's "file:line", where those are known.

        Finding("mass-lost", "0.3% of the mass is gone", ranks=(2,), location="step.py:7")
    """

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
    """The `findings` of one check. A report is true if it is `ok`, and prints as its findings.

    Look through it, or let it fail the test:

        report = check_comm(comm)
        broken = {finding.rule for finding in report.findings}
        report.raise_for_errors()
    """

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
    """An invariant was broken. This is an `AssertionError` whose `findings` hold the details.

    To test that a check fires:

        with pytest.raises(InvariantError, match="buffer-changed"), buffers.unchanged(grid):
            grid[0] += 1
    """

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__(self.findings)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.findings))


class InvariantWarning(RuntimeWarning):
    """A finding that does not fail the test. This is a `RuntimeWarning`.

    To make all such findings fail:

        @pytest.mark.filterwarnings("error::pytest_hpcinvariants.InvariantWarning")
        def test_solver(): ...
    """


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
