"""One small process beside each rank, which works when the rank cannot.

It tells the controller how the rank ended, fetches the stack of a rank that holds the GIL,
and kills the rank as soon as the controller is gone, on whichever host they are.

The launcher runs this file as a script, which becomes three processes:

    stub      what the launcher sees, and kills after an MPI_Abort
    keeper    outside the stub's process group, so it outlives that and can still report
    rank      the real program, in a group of its own
"""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import re
import select
import signal
import socket
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING or __package__:
    from pytest_hpcinvariants.mpi import channel as wire
    from pytest_hpcinvariants.mpi.launch import placement
    from pytest_hpcinvariants.mpi.supervisor import rank_files as traces
else:
    # Importing the package would delay every rank's start.
    sys.path.insert(0, __file__.rpartition("/")[0])
    import placement
    import traces
    import wire

_POLL_SECONDS = 0.02
_STACK_SECONDS = 2.0
_ABORT_SECONDS = 0.3
_SEGMENT = re.compile(rb" (/dev/shm/(?:mpich_shm_|sm_segment\.|vader_segment\.)\S+)\n")


class Keeper:
    """Answers the controller until it hangs up. Subclasses know how a rank ends."""

    def __init__(
        self, control: wire.Connection, pid: int, files: traces.Traces, live: bool
    ) -> None:
        self.control = control
        self.pid = pid
        self.files = files
        self.ended = False
        self._segments: set[str] = set()
        self._streams = (
            [_Stream("stdout", files.stdout), _Stream("stderr", files.stderr)] if live else []
        )

    def serve(self, alarms: list[int], polling: bool) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                wait = _POLL_SECONDS if polling and not self.ended else None
                watched = [self.control.socket.fileno(), *([] if self.ended else alarms)]
                ready = _readable(watched, wait)
                if not self.ended:
                    self.check(ready)
                if watched[0] in ready:
                    for request in self.control.receive_ready():
                        self._answer(request)
                self._forward_output()

    def check(self, ready: list[int]) -> None:
        """Call `report_end` if the rank has ended."""
        raise NotImplementedError

    def report_end(self, code: int | None, by_launcher: bool = False) -> None:
        self.ended = True
        self._forward_output()
        self.control.send(
            {"event": "ended", "code": code, "by_launcher": by_launcher, **self._status()}
        )

    def fetch_stack(self) -> None:
        before = size = traces.size_of(self.files.stack)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, traces.STACK_SIGNAL)
        give_up = time.monotonic() + _STACK_SECONDS
        while time.monotonic() < give_up:
            time.sleep(_POLL_SECONDS)
            size, last = traces.size_of(self.files.stack), size
            if size == last != before and traces.read_text(self.files.stack).endswith("\n"):
                return

    def note_segments(self) -> None:
        """MPI removes its shared memory only in MPI_Finalize, which a killed rank never calls."""
        if not self.ended:
            with contextlib.suppress(OSError), open(f"/proc/{self.pid}/maps", "rb") as maps:
                self._segments.update(map(os.fsdecode, _SEGMENT.findall(maps.read())))

    def remove_segments(self) -> None:
        for path in self._segments:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _answer(self, request: wire.Message) -> None:
        self.note_segments()
        if request["stack"] and not self.ended:
            self.fetch_stack()
            self.check([])
        self._forward_output()
        self.control.send({"event": "status", **(self._status() if request["stack"] else {})})

    def _status(self) -> wire.Message:
        return {
            "phase": self.files.get_phase(),
            "stack": traces.read_text(self.files.stack),
            "stdout": traces.read_text(self.files.stdout),
            "stderr": traces.read_text(self.files.stderr),
        }

    def _forward_output(self) -> None:
        for stream in self._streams:
            # Up to the present end only, or a rank that prints for ever would keep us here.
            end = traces.size_of(stream.descriptor)
            while stream.offset < end:
                self.control.send({"event": "output", "stream": stream.name, "text": stream.read()})


class _Stream:
    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        self.descriptor = descriptor
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> str:
        chunk = os.pread(self.descriptor, 2**20, self.offset)
        self.offset += len(chunk)
        return self._decoder.decode(chunk)


class _Parent(Keeper):
    """The keeper of a rank that it started itself."""

    def keep(self, stub: int, child_signals: int, order: wire.Message) -> int:
        self._stub, self._child_signals, self._order = stub, child_signals, order
        self._code: int | None = None
        try:
            self.serve([stub, child_signals], polling=order["live"])
        finally:
            code = self._reap()
            self.remove_segments()
        return code

    def check(self, ready: list[int]) -> None:
        signals = os.read(self._child_signals, 512) if self._child_signals in ready else b""
        launcher_gone = self._stub in ready or signal.SIGTERM in signals
        if launcher_gone:
            # After an MPI_Abort from C, the rank that called it exits by itself.
            give_up = time.monotonic() + _ABORT_SECONDS
            while not self._exited() and time.monotonic() < give_up:
                time.sleep(_POLL_SECONDS)
        exited = self._exited()
        if not exited and not launcher_gone:
            return
        if not exited and self._order["is_pytest"]:
            self.fetch_stack()
        self.report_end(self._reap(), by_launcher=not exited)
        # While we stay, the launcher spares the other ranks, whose stacks the report needs.
        # Any other program is left to the launcher's own judgement.
        if not self._order["is_pytest"]:
            raise EOFError

    def _exited(self) -> bool:
        if self._code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code is not None

    def _reap(self) -> int:
        """Kill the rank and whatever it started, and return its exit code."""
        if self._code is None:
            self.note_segments()
        if not self.ended:
            self.ended = True
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        if self._code is None:
            os.kill(self.pid, signal.SIGKILL)  # it may have left its group
            self._code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._code


def join(
    addresses: Sequence[str], secret: str, place: placement.Placement | None
) -> tuple[wire.Connection, wire.Connection]:
    """Connect twice: for the keeper, and for the rank."""
    token = os.urandom(8).hex()
    control, address = wire.connect(addresses, secret)
    host = socket.gethostname()
    control.send({"event": "hello", "role": "keeper", "token": token, "host": host, "place": place})
    channel, _ = wire.connect([address], secret)
    channel.send({"event": "hello", "role": "rank", "token": token})
    return control, channel


def _readable(descriptors: list[int], seconds: float | None) -> list[int]:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [ready for ready, _ in poll.poll(None if seconds is None else seconds * 1000)]


def _leave_stub() -> int:
    """Fork. The child returns with a descriptor that turns readable when the stub is gone."""
    gone, alive = os.pipe()
    keeper = os.fork()
    if keeper:
        _exit_as(os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1]))
    os.close(alive)
    os.setpgid(0, 0)
    return gone


def _exit_as(code: int) -> NoReturn:
    os._exit(code if code >= 0 else 128 - code)


def _start_rank(
    order: wire.Message,
    place: placement.Placement | None,
    channel: wire.Connection,
    files: traces.Traces,
) -> int:
    # Not every launcher carries the environment to other hosts.
    environ = {**order["environ"], **os.environ, **order["env"]}
    if order["gpus"]:
        if TYPE_CHECKING or __package__:
            from pytest_hpcinvariants.mpi.launch import gpus
        else:
            import gpus
        if place is None or place.local_rank is None:
            raise OSError("gpus= needs the local rank, which this launcher does not give")
        try:
            environ |= gpus.assign(order["gpus"], place.local_rank, order["gpu_count"], environ)
        except gpus.TooFewGpus as shortage:
            raise _Skip(str(shortage)) from None
    if order["is_pytest"]:
        # In a file, because thousands of test ids are too long for a variable.
        briefing = traces.nameless_file()
        os.write(briefing, json.dumps(order["briefing"]).encode())
        descriptors = [briefing, channel.socket.fileno(), *files]
        environ[placement.RANK_VARIABLE] = ",".join(map(str, descriptors))
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
    os.chdir(order["cwd"])
    os.environ["PATH"] = environ.get("PATH", os.defpath)
    return os.posix_spawnp(
        order["argv"][0],
        order["argv"],
        environ,
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_DUP2, files.stdout, 1),
            (os.POSIX_SPAWN_DUP2, files.stderr, 2),
        ],
        setpgroup=0,
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # which Python ignores
    )


class _Skip(Exception):
    pass


def main(addresses: Sequence[str]) -> NoReturn:
    secret = os.environ.pop(wire.SECRET_VARIABLE, None)
    if secret is None:
        sys.exit(f"The launcher must pass the variable {wire.SECRET_VARIABLE} on to the ranks.")
    stub = _leave_stub()
    place = placement.placement(os.environ)
    try:
        control, channel = join(addresses, secret, place)
        order = control.receive()
    except (OSError, EOFError) as error:
        sys.exit(f"A rank on {socket.gethostname()} cannot reach pytest: {error}")

    child_signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        files = traces.Traces.create()
        pid = _start_rank(order, place, channel, files)
    except (OSError, _Skip) as error:
        control.send({"event": "refused", "reason": str(error), "skip": isinstance(error, _Skip)})
        _readable([control.socket.fileno(), stub], None)
        _exit_as(1)
    channel.socket.close()
    _exit_as(_Parent(control, pid, files, order["live"]).keep(stub, child_signals, order))


if __name__ == "__main__":
    main(sys.argv[1:])
