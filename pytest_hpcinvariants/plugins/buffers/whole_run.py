"""What the two plugins that judge a whole run have in common: the update, and the unused files."""

from __future__ import annotations

import pytest

from pytest_hpcinvariants.plugins.ranks import WORLD

_MAX_LINES = 20


class WholeRun:
    """Knows whether this process saw the run through, and shows `lines` at its end."""

    title: str

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.lines: list[str] = []
        self._was_interrupted = False

    @property
    def sees_every_report(self) -> bool:
        """False on ranks and xdist's workers. Rank 0 may fork the process for which it is true."""
        return WORLD not in self.config.stash and not hasattr(self.config, "workerinput")

    def came_to_its_end(self, session: pytest.Session) -> bool:
        is_cut_short = self._was_interrupted or session.shouldstop or session.shouldfail
        ends = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        return not is_cut_short and session.exitstatus in ends

    def pytest_keyboard_interrupt(self) -> None:
        self._was_interrupted = True  # Also by pytest.exit, whose exit code may be 0.

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self.lines:
            return
        shown = self.lines if terminalreporter.verbosity > 0 else self.lines[:_MAX_LINES]
        terminalreporter.write_sep("-", self.title)
        for line in shown:
            terminalreporter.write_line(line)
        if len(shown) < len(self.lines):
            terminalreporter.write_line(
                f"and {len(self.lines) - len(shown):,} more, which -v shows"
            )
