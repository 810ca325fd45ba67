"""Hears a rank's MPI calls through the seam, and writes them into a `TrafficLog`.

Each handler lets the call proceed before it looks at the arguments. So a call that MPI refuses
raises as it always did, and is not counted.
"""

from __future__ import annotations

import collections
import functools
import os
import time
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from pytest_hpcinvariants import calls
from pytest_hpcinvariants.bandwidth.traffic.collectives import bytes_given, message_bytes
from pytest_hpcinvariants.bandwidth.traffic.log import Kind, LogEntry, TrafficLog
from pytest_hpcinvariants.bandwidth.traffic.peers import Peers, peers_of, world_ranks
from pytest_hpcinvariants.frames import format_location

#: What to do when a request completes, given its status.
OnCompletion = Callable[[Any], None]

_ENDS_ONE_SIDED = ("Fence", "Complete", "Unlock", "Unlock_all", "Flush", "Flush_all", "Free")


class TrafficListener:
    """Fills `log` for as long as the subscription that `listen()` gives is on."""

    def __init__(self, log: TrafficLog) -> None:
        self.log = log
        # By `id`, since the sanitizer may swap a handle. Holding the object keeps its id its own.
        self._pending: dict[int, tuple[MPI.Request, OnCompletion]] = {}
        self._persistent: dict[int, tuple[MPI.Request, Callable[[float], OnCompletion | None]]] = {}
        self._probed: dict[int, tuple[MPI.Message, Peers]] = {}
        # By handle: accesses that wait for a window's synchronization, or for a file's `_end`.
        self._unsynced: dict[int, list[tuple[int, LogEntry]]] = collections.defaultdict(list)
        self._split_accesses: dict[int, LogEntry] = {}

    def listen(self) -> calls.Subscription:
        """Start listening, as in `with listener.listen():`."""
        handlers: dict[Any, Callable[[Any], Any]] = {
            calls.SendCall: self._on_send,
            calls.method(MPI.Comm, "Psend_init"): self._on_send,
            calls.ReceiveCall: self._on_receive,
            calls.method(MPI.Comm, "Precv_init"): self._on_receive,
            calls.SendReceiveCall: self._on_send_receive,
            calls.ProbeCall: self._on_probe,
            calls.MatchedReceiveCall: self._on_matched_receive,
            calls.StartCall: self._on_start,
            calls.CompletionCall: self._on_completion,
            calls.CollectiveCall: self._on_collective,
            calls.OneSidedCall: self._on_one_sided,
            **{calls.method(MPI.Win, name): self._on_window_sync for name in _ENDS_ONE_SIDED},
            calls.FileAccessCall: self._on_file_access,
        }
        return calls.listen(handlers, calls.Layer.OBSERVE)

    def _on_send(self, call: calls.SendCall) -> Any:
        start = time.perf_counter()
        result = call.proceed()
        if call.dest == MPI.PROC_NULL:
            return result
        size = message_bytes(call, call.buf, getattr(call, "partitions", 1))
        site, dest, tag = _site(call), peers_of(call.comm).world_ranks[call.dest], int(call.tag)

        def send(start: float) -> None:
            self.log.entries.append(LogEntry("message", size, site, start, None, dest, tag))

        if call.method.name.endswith("_init"):
            self._persistent[id(result)] = result, send
        else:
            send(start)
        return result

    def _on_receive(self, call: calls.ReceiveCall) -> Any:
        if not call.method.name.endswith("_init"):
            return self._receive(call, None)
        request = call.proceed()
        arrive = functools.partial(self._arrive, peers_of(call.comm))
        self._persistent[id(request)] = request, lambda start: arrive
        return request

    def _on_send_receive(self, call: calls.SendReceiveCall) -> Any:
        start = time.perf_counter()
        result = self._receive(call, None)
        if call.method.form == "nonblocking":
            arrive = functools.partial(self._arrive_as_asked, call, peers_of(call.comm))
            self._pending[id(result)] = result, arrive
        if call.dest != MPI.PROC_NULL:
            size, dest = (
                message_bytes(call, call.sendbuf),
                peers_of(call.comm).world_ranks[call.dest],
            )
            sent = LogEntry("message", size, _site(call), start, None, dest, int(call.sendtag))
            self.log.entries.append(sent)
        return result

    def _on_probe(self, call: calls.ProbeCall) -> Any:
        message = call.proceed()
        if isinstance(message, MPI.Message):
            self._probed[id(message)] = message, peers_of(call.comm)
        return message

    def _on_matched_receive(self, call: calls.MatchedReceiveCall) -> Any:
        probed = self._probed.pop(id(call.message), None)
        return self._receive(call, probed[1]) if probed else call.proceed()

    def _receive(self, call: Any, peers: Peers | None) -> Any:
        if call.method.form == "nonblocking":
            request = call.proceed()
            arrive = functools.partial(self._arrive, peers or peers_of(call.comm))
            self._pending[id(request)] = request, arrive
            return request
        status = MPI.Status() if call.status is None else call.status
        result = call.proceed(status=status)
        self._arrive(peers or peers_of(call.comm), status)
        return result

    def _arrive(self, peers: Peers, status: MPI.Status) -> None:
        now, source = time.perf_counter(), status.source
        if 0 <= source < len(peers.world_ranks) and not status.Is_cancelled():
            self.log.arrivals.append((peers.world_ranks[source], status.tag, status.count, now))

    def _arrive_as_asked(self, call: Any, peers: Peers, status: MPI.Status) -> None:
        """MPICH does not fill in the status of an `Isendrecv`, so then go by the arguments."""
        is_wildcard = call.source == MPI.ANY_SOURCE or call.recvtag == MPI.ANY_TAG
        is_filled = status.count and (status.source, status.tag) == (call.source, call.recvtag)
        if not (is_wildcard or is_filled):
            status = MPI.Status()
            status.source, status.tag = call.source, call.recvtag
            status.count = calls.nbytes(call.recvbuf) or 0
        self._arrive(peers, status)

    def _on_start(self, call: calls.StartCall) -> Any:
        start = time.perf_counter()
        result = call.proceed()
        for request in call.requests:
            known = self._persistent.get(id(request))
            if known and (on_completion := known[1](start)):
                self._pending[id(request)] = request, on_completion
        return result

    def _on_completion(self, call: calls.CompletionCall) -> Any:
        if not self._pending:
            return call.proceed()
        which, status = call.which, call.status
        if status is None:
            status = [] if which in ("some", "all") else MPI.Status()
        result = call.proceed(status=status)
        for position, index in enumerate(call.completed(result)):
            if pending := self._pending.pop(id(call.requests[index]), None):
                pending[1](status[position] if which in ("some", "all") else status)
        return result

    def _on_collective(self, call: calls.CollectiveCall) -> Any:
        start = time.perf_counter()
        result = call.proceed()
        end = time.perf_counter()
        size, site, members = bytes_given(call), _site(call), peers_of(call.comm).members_hash

        def begin(start: float, end: float | None = None) -> OnCompletion:
            self.log.entries.append(LogEntry("collective", size, site, start, end, members))
            return functools.partial(_finish, self.log.entries[-1])

        if call.method.form == "blocking":
            begin(start, end)
        elif call.method.form == "persistent":
            self._persistent[id(result)] = result, begin
        else:
            self._pending[id(result)] = result, begin(start)
        return result

    def _on_one_sided(self, call: calls.OneSidedCall) -> Any:
        start = time.perf_counter()
        result = call.proceed()
        if call.target_rank == MPI.PROC_NULL:
            return result
        size = max(calls.nbytes(call.origin) or 0, calls.nbytes(call.result) or 0)
        kind: Kind = "get" if call.method.family == "Get" or call.op == MPI.NO_OP else "put"
        target = world_ranks(call.win.Get_group())[call.target_rank]
        entry = LogEntry(kind, size, _site(call), start, None, target)
        self.log.entries.append(entry)
        self._unsynced[call.win.handle].append((call.target_rank, entry))
        # A put's request says only that its buffer is free again.
        if kind == "get" and call.method.form == "nonblocking":
            self._pending[id(result)] = result, functools.partial(_finish, entry)
        return result

    def _on_window_sync(self, call: calls.WindowCall) -> Any:
        handle = call.win.handle
        result = call.proceed()
        for target, entry in self._unsynced.pop(handle, ()):
            if call.rank in (None, target):
                _finish(entry)
            else:
                self._unsynced[handle].append((target, entry))
        return result

    def _on_file_access(self, call: calls.FileAccessCall) -> Any:
        start, name = time.perf_counter(), call.method.name
        kind: Kind = "read" if call.method.family.startswith("Read") else "write"
        # A read may meet the end of the file. A compiled caller's status is its own.
        status = None
        if kind == "read" and call.method.form == "blocking" and not call.compiled:
            status = MPI.Status() if call.status is None else call.status
        result = call.proceed() if status is None else call.proceed(status=status)
        if name.endswith("_end"):
            if begun := self._split_accesses.pop(call.file.handle, None):
                _finish(begun)
            return result
        size = calls.nbytes(call.buf) or 0
        if status is not None and status.count >= 0:
            size = min(size, status.count)
        entry = LogEntry(kind, size, _site(call), start)
        self.log.entries.append(entry)
        if name.endswith("_begin"):
            self._split_accesses[call.file.handle] = entry
        elif call.method.form == "nonblocking":
            self._pending[id(result)] = result, functools.partial(_finish, entry)
        else:
            _finish(entry)
        return result


def _finish(entry: LogEntry, status: object = None) -> None:
    entry.end = entry.end or time.perf_counter()


def _site(call: calls.Call) -> str:
    return _describe_site(
        call.path, call.line, call.method.name, call.compiled and call.compiled[0]
    )


@functools.lru_cache(4096)
def _describe_site(path: str, line: int, name: str, library: str | None) -> str:
    caller = f" in {library.rpartition(os.sep)[2]}" if library else ""
    return f"{format_location(path, line) if path else ''} {name}{caller}".lstrip()
