"""Shows ranks' output as it is written, under `-s`, each line labelled."""

from __future__ import annotations

import sys

import pytest


def wants_live_output(config: pytest.Config) -> bool:
    return config.getoption("capture", "no") in ("no", "tee-sys")


class LiveOutput:
    def __init__(self, config: pytest.Config) -> None:
        self.is_wanted = wants_live_output(config)
        self._unfinished_line: tuple[int, str] | None = None
        self._at_line_start = False
        config.pluginmanager.register(self)

    def write(self, rank: int, stream: str, text: str) -> None:
        """A line that another rank interrupts is continued under a new label."""
        file = sys.stderr if stream == "stderr" else sys.stdout
        for line in text.splitlines(keepends=True):
            if self._unfinished_line != (rank, stream):
                file.write(f"[rank {rank}] " if self._at_line_start else f"\n[rank {rank}] ")
            file.write(line.encode(file.encoding, "replace").decode(file.encoding))
            self._at_line_start = line.endswith("\n")
            self._unfinished_line = None if self._at_line_start else (rank, stream)
        file.flush()

    def pytest_runtest_logstart(self) -> None:
        # Pytest's own progress marks leave the line open.
        self._at_line_start, self._unfinished_line = False, None
