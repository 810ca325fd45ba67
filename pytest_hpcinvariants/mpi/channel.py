"""The channel between the controller and the processes that it started.

A message is a dataclass that derives from `Message`. It travels as length-prefixed JSON on a
socket, never over MPI, so the channel works when MPI is stuck. `listener` is the other half of
the handshake.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import socket
import threading
from collections.abc import Sequence
from select import POLLIN, poll  # by name, so that a race search's patches pass us by
from typing import Any

# Open MPI hands only variables that start with OMPI_ to other hosts; the rest hand on all.
SECRET_VARIABLE = "OMPI_HPCINVARIANTS_SECRET"
MAX_FRAME_BYTES = 256 * 2**20
NONCE_BYTES = 16
PROOF_BYTES = 32
_CONNECT_SECONDS = 5
_HANDSHAKE_SECONDS = 120
_KIND = "__message__"
_kinds: dict[str, type[Message]] = {}


class Message:
    """The base of the dataclasses that can be sent. They may hold each other, and JSON data."""

    def __init_subclass__(cls) -> None:
        _kinds[cls.__name__] = cls


class Connection:
    """One end of the channel. Ranks `send`, which waits; the controller `post`s, which does not."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = sock
        self._received = bytearray()
        self._unsent = bytearray()
        self._sending = threading.Lock()

    @property
    def is_sending(self) -> bool:
        return self._sending.locked()

    def send(self, message: Message) -> None:
        frame = encode(message)
        with self._sending:
            self.socket.sendall(frame)

    def post(self, frames: bytes = b"") -> bool:
        """Send what the socket takes now, and keep the rest. True if nothing is left."""
        self._unsent += frames
        try:
            del self._unsent[: self.socket.send(self._unsent, socket.MSG_DONTWAIT)]
        except BlockingIOError:
            pass
        except OSError:  # the other side is gone, which shows when we next read
            self._unsent.clear()
        return not self._unsent

    def receive(self, timeout: float | None = None) -> Message:
        """Wait for the next message. Raises `EOFError` if none can come, or `TimeoutError`."""
        while (message := self._next_buffered()) is None:
            if timeout is not None and not readable([self.socket.fileno()], timeout):
                raise TimeoutError
            self._fill()
        return message

    def receive_ready(self) -> list[Message]:
        """The messages that have arrived, without waiting. Raises `EOFError` if none can come."""
        with contextlib.suppress(BlockingIOError):
            self._fill(socket.MSG_DONTWAIT)
        return list(iter(self._next_buffered, None))

    def _fill(self, flags: int = 0) -> None:
        try:
            chunk = self.socket.recv(2**16, flags)
        except BlockingIOError:
            raise
        except OSError as error:
            raise EOFError(str(error)) from error
        if not chunk:
            raise EOFError("the connection was closed")
        self._received += chunk

    def _next_buffered(self) -> Message | None:
        if len(self._received) < 4:
            return None
        length = int.from_bytes(self._received[:4], "big")
        if length > MAX_FRAME_BYTES:
            raise EOFError(f"a frame of {length} bytes is over the limit")
        if len(self._received) < 4 + length:
            return None
        try:
            message: Message = _decoder.decode(self._received[4 : 4 + length].decode())
        except ValueError as error:
            raise EOFError("a frame is not JSON") from error
        del self._received[: 4 + length]
        return message


def readable(descriptors: list[int], seconds: float | None) -> list[int]:
    waiting = poll()
    for descriptor in descriptors:
        waiting.register(descriptor, POLLIN)
    return [ready for ready, _ in waiting.poll(None if seconds is None else seconds * 1000)]


def encode(message: Message) -> bytes:
    payload = _encoder.encode(message).encode()
    if len(payload) > MAX_FRAME_BYTES:
        raise ValueError(
            f"a rank's report of {len(payload) >> 20} MiB is over the limit of "
            f"{MAX_FRAME_BYTES >> 20} MiB: record less data in this test"
        )
    return len(payload).to_bytes(4, "big") + payload


def _plain(value: object) -> object:
    if isinstance(value, Message):
        kind = type(value)
        given = {k: v for k, v in vars(value).items() if v is not getattr(kind, k, _KIND)}
        return {_KIND: kind.__name__, **given}
    # Users put anything on reports: numpy values keep their numbers, and the rest become text.
    to_list = getattr(value, "tolist", None)
    plain = to_list() if callable(to_list) and not isinstance(value, type) else value
    return str(value) if type(plain) is type(value) else plain


def _typed(fields: dict[str, Any]) -> object:
    return _kinds[fields.pop(_KIND)](**fields) if _KIND in fields else fields


_encoder = json.JSONEncoder(default=_plain)
_decoder = json.JSONDecoder(object_hook=_typed)


def proof(secret: str, role: str, nonce: bytes) -> bytes:
    return hmac.digest(secret.encode(), role.encode() + nonce, "sha256")


def connect(addresses: Sequence[str], secret: str) -> tuple[Connection, str]:
    """Reach the controller at the first address, a path or "host:port", where it answers.

    Each side proves that it holds the secret, which itself is never sent.
    """
    failures = []
    for address in addresses:
        try:
            sock = _dial(address)
        except OSError as error:
            failures.append(f"{address}: {error}")
            continue
        try:
            _handshake(sock, secret)
        except OSError as error:
            sock.close()
            failures.append(f"{address}: {error}")
            continue
        return Connection(sock), address
    raise ConnectionError("; ".join(failures))


def _dial(address: str) -> socket.socket:
    if not address.startswith("/"):
        host, _, port = address.rpartition(":")
        return socket.create_connection((host, int(port)), _CONNECT_SECONDS)
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(address)
    except OSError:
        sock.close()
        raise
    return sock


def _handshake(sock: socket.socket, secret: str) -> None:
    sock.settimeout(_HANDSHAKE_SECONDS)
    nonce = os.urandom(NONCE_BYTES)
    sock.sendall(nonce)
    with sock.makefile("rb") as stream:
        answer = stream.read(PROOF_BYTES + NONCE_BYTES)
    if not hmac.compare_digest(answer[:PROOF_BYTES], proof(secret, "controller", nonce)):
        raise ConnectionError("this is not the pytest that started us")
    sock.sendall(proof(secret, "rank", answer[PROOF_BYTES:]))
