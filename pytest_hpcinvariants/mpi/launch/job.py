"""The controller's hold on one launch: its keepers, its ranks and its launcher."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import resource
import selectors
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

from pytest_hpcinvariants.mpi.channel import SECRET_VARIABLE, Connection, Message, encode
from pytest_hpcinvariants.mpi.launch.vendors import LaunchError, resolve_program
from pytest_hpcinvariants.mpi.listener import Listener
from pytest_hpcinvariants.mpi.supervisor.rank_files import read_text

_KEEPER = Path(__file__).with_name("keeper.py")
_LAUNCHER_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 10.0
_SPARE_DESCRIPTORS = 1024

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A process that a test forks must not keep ranks alive after pytest is killed."""
    for sock in list(_open_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


@dataclasses.dataclass(frozen=True)
class Launch:
    """How to start keepers. `command` wraps a program's argv in the launcher's."""

    size: int
    command: Callable[[list[str]], list[str]]
    environ: Mapping[str, str]
    cwd: Path
    tcp: bool


@dataclasses.dataclass(eq=False)
class Member:
    rank: int = 0
    host: str = ""
    control: Connection | None = None
    channel: Connection | None = None
    #: The keeper's "ended" message; with `code` None if the keeper itself vanished.
    end: Message | None = None
    #: The keeper's latest answer to `Job.ask_keepers`.
    status: Message | None = None


Event = tuple[Member, Message]


class Job:
    """Each keeper that joins is sent `order`, which says what to run."""

    def __init__(self, size: int, listener: Listener, order: Message | None) -> None:
        self.size = size
        self.members: list[Member] = []
        self.command: list[str] = []
        self._listener = listener
        self._order = order
        self._launcher: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by kill)
        self._by_token: dict[str, Member] = {}
        self._connections: dict[Connection, Member | None] = {}
        self._greeted = 0
        self._events: list[Event] = []
        self._selector = selectors.DefaultSelector()
        _allow_descriptors(2 * size + _SPARE_DESCRIPTORS)
        listener.serve(self._selector, self._admit)

    @classmethod
    def launch(cls, launch: Launch, order: Message) -> Job:
        order = {**order, "environ": dict(launch.environ)}
        job = cls(launch.size, Listener(launch.size, launch.tcp), order)
        try:
            job._start(launch)
        except BaseException:
            job.kill()
            raise
        return job

    @property
    def launcher_code(self) -> int | None:
        return None if self._launcher is None else self._launcher.poll()

    def launcher_output(self) -> str:
        return read_text(self._log.fileno())

    def launcher_command(self) -> str:
        """The command line, less our own part of it."""
        ours = self.command.index(str(_KEEPER)) - 2 if str(_KEEPER) in self.command else None
        return shlex.join(self.command[:ours])

    def events(self, deadline: float) -> list[Event]:
        """What has happened. Waits a moment at most, so that callers can watch the launcher."""
        if not self._events:
            self._read(min(deadline - time.monotonic(), _LAUNCHER_POLL_SECONDS))
        events, self._events = self._events, []
        return events

    def tell_ranks(self, message: Message) -> None:
        frame = encode(message)
        for member in self.members:
            _send(member.channel, frame)

    def ask_keepers(self, stack: bool) -> None:
        """Have each keeper send pending output and, with `stack`, fill in `Member.status`."""
        frame = encode({"stack": stack})
        for member in self.members:
            member.status = None
            _send(member.control, frame)
        self._read_until(lambda m: m.status is not None or m.control is None, _ANSWER_SECONDS)

    def kill(self, patience: float = 0.0) -> None:
        """Hang up, upon which each keeper kills its rank, and then see the launcher out."""
        self._listener.close()
        for member in self.members:
            if member.control is not None:
                with contextlib.suppress(OSError):
                    member.control.socket.shutdown(socket.SHUT_WR)
        self._read_until(lambda member: member.control is None, 3.0)
        for connection in list(self._connections):
            self._drop(connection)
        if self._launcher is not None:
            _stop(self._launcher, patience)
        self._selector.close()
        self._log.close()

    def _start(self, launch: Launch) -> None:
        keeper = [sys.executable, "-S", str(_KEEPER), *self._listener.addresses]
        self.command = launch.command(keeper)
        program = resolve_program(self.command[0], launch.environ)
        if program is None:
            raise LaunchError(
                f"the launcher {self.command[0]!r} was not found, or cannot be run. "
                "Put it on PATH, or correct --hpc-launcher."
            )
        # Only a launcher that goes to other hosts can be kept waiting.
        tether = [sys.executable, "-S", str(_KEEPER.with_name("tether.py"))] if launch.tcp else []
        try:
            self._launcher = subprocess.Popen(
                [*tether, program, *self.command[1:]],
                env={**launch.environ, SECRET_VARIABLE: self._listener.secret},
                cwd=launch.cwd,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is for pytest, which ends the ranks in order
            )
        except OSError as error:
            raise LaunchError(f"the launcher cannot be run: {error}. See --hpc-launcher.") from None

    def _read(self, seconds: float) -> None:
        for key, _ in self._selector.select(max(seconds, 0)):
            key.data()

    def _read_until(self, done: Callable[[Member], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        waiting = list(self.members)
        while waiting and time.monotonic() < deadline:
            if done(waiting[-1]):
                waiting.pop()
            else:
                self._read(deadline - time.monotonic())

    def _admit(self, connection: Connection) -> None:
        self._connections[connection] = None
        _open_sockets.add(connection.socket)
        self._selector.register(
            connection.socket, selectors.EVENT_READ, lambda: self._receive(connection)
        )

    def _receive(self, connection: Connection) -> None:
        try:
            messages = connection.receive_ready()
        except EOFError:
            self._drop(connection)
            return
        for message in messages:
            member = self._connections[connection] or self._greet(connection, message)
            if message["event"] == "status":
                member.status = message
                continue
            if message["event"] == "ended":
                member.end = message
            self._events.append((member, message))

    def _greet(self, connection: Connection, hello: Message) -> Member:
        if hello["token"] not in self._by_token:
            self._by_token[hello["token"]] = Member(rank=len(self.members))
            self.members.append(self._by_token[hello["token"]])
        member = self._connections[connection] = self._by_token[hello["token"]]
        if hello["role"] == "rank":
            member.channel = connection
        else:
            member.control, member.host = connection, hello["host"]
            member.rank = hello["place"][0] if hello["place"] else member.rank
            if self._order is not None:
                _send(connection, encode(self._order))
        self._greeted += 1
        if self._greeted == 2 * self.size:
            self._listener.close()
        return member

    def _drop(self, connection: Connection) -> None:
        member = self._connections.pop(connection)
        self._selector.unregister(connection.socket)
        connection.socket.close()
        if member is not None and connection is member.channel:
            member.channel = None
        elif member is not None:
            member.control = None
            if member.end is None:
                member.end = {"event": "ended", "code": None, "by_launcher": True}
                self._events.append((member, member.end))


def _send(connection: Connection | None, frame: bytes) -> None:
    if connection is not None:
        with contextlib.suppress(OSError):  # its end shows when we next read
            connection.send_frame(frame)


def _stop(launcher: subprocess.Popen[bytes], patience: float) -> None:
    # SIGTERM first, so that it removes its shared memory and releases its slots.
    for wait, next_signal in [(patience, signal.SIGTERM), (3.0, signal.SIGKILL)]:
        deadline = time.monotonic() + wait
        while launcher.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        if launcher.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(launcher.pid, next_signal)
    launcher.wait()


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
