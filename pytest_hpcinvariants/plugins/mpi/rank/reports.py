"""Boils a rank's reports down to what the controller needs, and sends them."""

from __future__ import annotations

import collections
import json
import os
import traceback

import pytest

from pytest_hpcinvariants.mpi.channel import Connection, Message
from pytest_hpcinvariants.mpi.supervisor import rank_files as traces
from pytest_hpcinvariants.plugins.payload import ATTRIBUTE

_STANDARD_ATTRIBUTES = {
    *vars(pytest.TestReport("", ("", None, ""), {}, "passed", None, "call")),
    "wasxfail",
}


class Reporter:
    """A passing test costs one small message. Anything else is sent at once, because the
    next phase may never end."""

    def __init__(
        self, config: pytest.Config, channel: Connection, files: traces.Traces, live: bool
    ) -> None:
        self._config = config
        self._channel = channel
        self._streams = {} if live else {"stdout": files.stdout, "stderr": files.stderr}
        self._subtest_call: pytest.CallInfo[None] | None = None
        self._reset()

    def _reset(self) -> None:
        self._unsent: list[Message] = []
        self._offsets = dict.fromkeys(self._streams, 0)
        self._sections_sent = 0
        self._properties_sent = 0
        self._subtests_seen: collections.Counter[str] = collections.Counter()
        self._failed_subtest = ""

    def begin(self) -> None:
        self._reset()
        for descriptor in self._streams.values():
            if traces.size_of(descriptor):
                os.ftruncate(descriptor, 0)

    def add(
        self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        summary = self._summarize(report, call, call.when)
        if summary["outcome"] == "failed" and summary["message"].startswith("Failed: Unexpected s"):
            # unittest's expectedFailure is a strict xfail, and another rank may have met it.
            xfail = {"reason": "", "strict": True, "crashes": True, "findings": True}
            self._channel.send({"event": "xfail", **xfail})
            summary["outcome"] = "passed"
        if sections := [*self._new_output(call.when), *report.sections[self._sections_sent :]]:
            summary["sections"] = sections
            self._sections_sent = len(report.sections)
        if properties := item.user_properties[self._properties_sent :]:
            summary["properties"] = [(str(name), _sendable(value)) for name, value in properties]
            self._properties_sent = len(item.user_properties)
        self._unsent.append(summary)
        failure = self._failed_subtest if call.when == "call" else ""
        if summary["outcome"] in ("failed", "xfailed"):
            failure = summary["signature"]
        if failure or summary["outcome"] != "passed":
            self._flush({"event": "reports", "failure": failure})

    def expect_subtest(self, call: pytest.CallInfo[None]) -> None:
        self._subtest_call = call

    def add_subtest(self, report: pytest.TestReport) -> None:
        summary = self._summarize(report, self._subtest_call, "subtest")
        name = (report.head_line or "").removeprefix(report.location[2])
        self._subtests_seen[name] += 1
        summary["name"] = f"{name} {self._subtests_seen[name]}"
        summary["serialized"] = self._serialize(report)
        self._unsent.append(summary)
        if report.failed:
            self._failed_subtest += summary["signature"]
            self._flush({"event": "reports", "failure": ""})  # the test goes on

    def add_breakage(self, text: str) -> None:
        """Fail the test for an error outside its phases, such as one in a plugin's hook."""
        summary = {"when": "call", "outcome": "failed", "start": 0, "duration": 0}
        message = text.strip().splitlines()[-1]
        self._unsent.append({**summary, "signature": text, "message": message, "longrepr": text})
        self._flush({"event": "reports", "failure": text})

    def finish(self, done: Message) -> None:
        try:
            self._flush({"event": "done", **done})
        except ValueError as too_large:
            self.add_breakage(str(too_large))
            self._flush({"event": "done", **done, "warnings": []})

    def _flush(self, message: Message) -> None:
        reports, self._unsent = self._unsent, []
        self._channel.send({**message, "reports": reports})

    def _new_output(self, when: str) -> list[tuple[str, str]]:
        sections = []
        for name, descriptor in self._streams.items():
            start, end = self._offsets[name], traces.size_of(descriptor)
            if end > start:
                sections.append(
                    (f"Captured {name} {when}", traces.read_text(descriptor, start, end))
                )
                self._offsets[name] = end
        return sections

    def _summarize(
        self, report: pytest.TestReport, call: pytest.CallInfo[None] | None, when: str
    ) -> Message:
        outcome = _outcome(report)
        summary = {"when": when, "outcome": outcome, "start": report.start}
        summary["duration"] = report.duration
        if when != "subtest":
            names = vars(report).keys() - _STANDARD_ATTRIBUTES
        else:
            names = vars(report).keys() & {ATTRIBUTE}
        if names:
            summary["extra"] = {name: _sendable(vars(report)[name]) for name in names}
        if outcome != "passed":
            longrepr = self._serialize(report)["longrepr"]
            crash = longrepr.get("reprcrash") if isinstance(longrepr, dict) else None
            summary |= {
                "longrepr": longrepr,
                "message": crash["message"] if crash else str(longrepr),
                "signature": _signature(call) or str(longrepr),
                "reason": getattr(report, "wasxfail", ""),
            }
        return summary

    def _serialize(self, report: pytest.TestReport) -> Message:
        hook = self._config.hook.pytest_report_to_serializable
        return {k: _sendable(v) for k, v in hook(config=self._config, report=report).items()}


def _outcome(report: pytest.TestReport) -> str:
    if report.skipped and hasattr(report, "wasxfail"):
        return "xfailed"
    # Whether a pass was unexpected depends on the other ranks.
    if isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]"):
        return "passed"
    return report.outcome


def _signature(call: pytest.CallInfo[None] | None) -> str | None:
    """Equal for the same exception from the same lines, whatever its message."""
    if call is None or call.excinfo is None:
        return None
    frames = traceback.walk_tb(call.excinfo.tb)
    lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames]
    rules = [finding.rule for finding in getattr(call.excinfo.value, "findings", ())]
    return " ".join([call.when, call.excinfo.typename, *lines, *rules])


def _sendable(value: object) -> object:
    if isinstance(value, dict | list | tuple):
        try:
            json.dumps(value, default=str)
        except (TypeError, ValueError):  # keys that are not text, or a cycle
            return str(value)
    return value
