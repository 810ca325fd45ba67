"""Runs a search in a forked copy of the process, so that it can leave nothing behind.

A schedule that is cut short may leave a global half changed or a thread stuck. In a suite that was
not written to be searched, that must not reach the next test.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import socket
import stat
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

T = TypeVar("T")

_LOOK_AGAIN_SECONDS = 0.002


class ForkFailed(Exception):
    """The copy gave no result. The message says what became of it."""


def run_forked(function: Callable[[], T], seconds: float) -> T:
    """Give what `function` returns in a copy of this process, which is killed after `seconds`."""
    with tempfile.TemporaryFile() as channel:
        with warnings.catch_warnings():
            # Of other threads. Should one have held a lock, the copy is stuck and is killed.
            warnings.simplefilter("ignore")
            try:
                pid = os.fork()
            except OSError as error:
                raise ForkFailed(f"no process could be started: {error}") from None
        if pid == 0:
            _be_the_copy(function, channel)
        code = _wait_for(pid, seconds)
        channel.seek(0)
        answer = channel.read()
    if code is None:
        raise ForkFailed(f"the search had not ended after {seconds:g} s")
    if code or not answer:
        raise ForkFailed(f"the search ended with code {code} {answer.decode(errors='replace')}")
    result: T = pickle.loads(answer)
    return result


def _be_the_copy(function: Callable[[], object], channel: IO[bytes]) -> NoReturn:
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        _detach_files(keep=channel.fileno())
        channel.write(pickle.dumps(function()))
        code = 0
    except BaseException:
        channel.write(traceback.format_exc(limit=-3).encode(errors="replace"))
    finally:
        channel.flush()
        os._exit(code)


def _wait_for(pid: int, seconds: float) -> int | None:
    """Its exit code, or None if it had to be killed."""
    end, ended = time.monotonic() + seconds, 0
    try:
        while time.monotonic() < end:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            time.sleep(_LOOK_AGAIN_SECONDS)
        return None
    except ChildProcessError:  # The suite ignores SIGCHLD, or collects children itself.
        ended = pid
        return 0
    finally:
        if not ended:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _detach_files(keep: int) -> None:
    """Put a dummy behind each open file, which the copy would otherwise share with the original."""
    for fd in [int(path.name) for path in Path("/dev/fd").iterdir() if int(path.name) != keep]:
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            mode = os.fstat(fd).st_mode
            if stat.S_ISSOCK(mode):
                dummy: Any = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
                dummy.setblocking(False)
            elif "eventpoll" in _description(fd):
                dummy = select.epoll()  # With it, the event loop of a wider fixture still runs.
            elif stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or fd <= 2:
                dummy = tempfile.TemporaryFile()  # noqa: SIM115
            else:
                continue
            with dummy:
                os.dup2(dummy.fileno(), fd)


def _description(fd: int) -> str:
    link = Path(f"/proc/self/fd/{fd}")
    return str(link.readlink()) if link.is_symlink() else ""
