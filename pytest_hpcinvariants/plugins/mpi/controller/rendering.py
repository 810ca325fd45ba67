"""Lays out what several ranks said, each distinct thing once, headed by its ranks."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pytest

from pytest_hpcinvariants.mpi.diagnosis import MAX_GROUPS, group_ranks, printable
from pytest_hpcinvariants.plugins.mpi.protocol import Trouble
from pytest_hpcinvariants.wording import format_ranks

_MAX_MESSAGE_CHARACTERS = 160


@dataclasses.dataclass
class Explanation:
    """A failure's text, as a chain of pytest's serialized tracebacks.

    In that form it keeps pytest's colours and `--tb` styles, and passes through xdist.
    """

    item: pytest.Item
    _chain: list[list[Any]] = dataclasses.field(default_factory=list)
    _crash: dict[str, Any] | None = None

    def add_text(self, text: str) -> None:
        if self._crash is None:
            line = (self.item.location[1] or 0) + 1
            headline = text.partition("\n")[0].removesuffix(":")
            headline = headline.removeprefix(f"{self.item.nodeid}: ")
            self._crash = {"path": str(self.item.path), "lineno": line, "message": headline}
        self._append(f"\n{text}" if self._chain else text)

    def add_failures(self, failures: Sequence[tuple[int, Trouble]]) -> None:
        by_signature: dict[str, list[tuple[int, Trouble]]] = {}
        for rank, trouble in failures:
            by_signature.setdefault(trouble.signature, []).append((rank, trouble))
        groups = list(by_signature.values())
        limit = _limit(self.item.config)
        for group in groups[:limit]:
            self._add_failure(group)
        if limit and groups[limit:]:
            ranks = format_ranks(rank for group in groups[limit:] for rank, _ in group)
            self.add_text(f"{ranks} failed in other ways, which -vv shows")

    def longrepr(self) -> Any:
        *earlier, (traceback, _, description) = self._chain
        chain = [*earlier, [traceback, self._crash, description]]
        longrepr = {"reprcrash": self._crash, "reprtraceback": traceback, "chain": chain}
        data = {
            "$report_type": "TestReport",
            "nodeid": self.item.nodeid,
            "location": self.item.location,
            "keywords": {},
            "outcome": "failed",
            "when": "call",
            "longrepr": {**longrepr, "sections": []},
        }
        return deserialize(self.item.config, data).longrepr

    def _add_failure(self, group: list[tuple[int, Trouble]]) -> None:
        """Ranks that failed at the same lines. Their messages may still differ."""
        group = sorted(group, key=lambda failure: failure[0])
        ranks = format_ranks(rank for rank, _ in group)
        first_rank, first = group[0]
        messages = group_ranks((rank, trouble.message) for rank, trouble in group)
        longrepr = first.longrepr
        if self._crash is None and isinstance(longrepr, dict) and longrepr["reprcrash"]:
            self._crash = {**longrepr["reprcrash"], "message": f"{ranks}: {first.message}"}
        self.add_text(
            f"{ranks} failed" + (f"; as on rank {first_rank}:" if len(messages) > 1 else ":")
        )
        if isinstance(longrepr, dict):
            self._chain += longrepr["chain"] or [[longrepr["reprtraceback"], None, None]]
        else:
            self._append(str(longrepr))
        others = [
            f"{format_ranks(ranks)}: {_first_line(message)}"
            for message, ranks in list(messages.items())[1:]
        ]
        if others:
            shown = others[: (_limit(self.item.config) or len(messages)) - 1]
            rest = [f"and {len(others) - len(shown)} more"] * (shown != others)
            self.add_text("\n".join([*shown, *rest]))

    def _append(self, text: str) -> None:
        entry = {"type": "ReprEntryNative", "data": {"lines": [printable(text) + "\n"]}}
        self._chain.append(
            [{"reprentries": [entry], "extraline": None, "style": "native"}, None, None]
        )


def deserialize(config: pytest.Config, data: dict[str, Any]) -> pytest.TestReport:
    unshared = json.loads(json.dumps(data))  # pytest rewrites each part where it lies
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(
        config=config, data=unshared
    )
    return report


def merge_sections(
    config: pytest.Config, sections: Mapping[int, Iterable[Sequence[str]]]
) -> list[tuple[str, str]]:
    """Ranks that come first in `sections` are the last to be cut."""
    by_title: dict[str, list[tuple[int, str]]] = {}
    for rank, pairs in sections.items():
        for title, text in pairs:
            by_title.setdefault(title, []).append((rank, text))
    merged = []
    for title, texts in by_title.items():
        groups = list(group_ranks(texts).items())
        shown = groups[: _limit(config)]
        for text, ranks in sorted(shown, key=lambda group: min(group[1])):
            merged.append((f"{title}, {format_ranks(ranks)}", printable(text)))
        if rest := [rank for _, ranks in groups[len(shown) :] for rank in ranks]:
            merged.append((f"{title}, {format_ranks(rest)}", "(left out; -vv shows it)\n"))
    return merged


def _limit(config: pytest.Config) -> int | None:
    return None if config.getoption("verbose", 0) >= 2 else MAX_GROUPS


def _first_line(message: str) -> str:
    return message.partition("\n")[0][:_MAX_MESSAGE_CHARACTERS]
