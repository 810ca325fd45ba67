"""The channel between the controller and its ranks: length-prefixed JSON on a socket.

The keeper imports this module without the package, so it uses the standard library alone.
"""

from __future__ import annotations

import hmac
import json
import os
import socket
import threading
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

# Open MPI hands only variables that start with OMPI_ to other hosts; the rest hand on all.
SECRET_VARIABLE = "OMPI_HPCINVARIANTS_SECRET"
MAX_FRAME_BYTES = 256 * 2**20
NONCE_BYTES = 16
PROOF_BYTES = 32
_CONNECT_SECONDS = 5
_HANDSHAKE_SECONDS = 120


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = sock
        self._received = bytearray()
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        self.send_frame(encode(message))

    def send_frame(self, frame: bytes) -> None:
        with self._sending:
            self.socket.sendall(frame)

    def receive(self) -> Message:
        """Wait for the next message. Raises `EOFError` if none can come."""
        while (message := self._next_buffered()) is None:
            self._fill()
        return message

    def receive_ready(self) -> list[Message]:
        """Read once from a socket that is ready, and return the messages now complete."""
        self._fill()
        return self.buffered()

    def buffered(self) -> list[Message]:
        return list(iter(self._next_buffered, None))

    def _fill(self) -> None:
        try:
            chunk = self.socket.recv(2**16)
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
            message: Message = json.loads(self._received[4 : 4 + length])
        except ValueError as error:
            raise EOFError("a frame is not JSON") from error
        del self._received[: 4 + length]
        return message


def encode(message: Message) -> bytes:
    payload = json.dumps(message, default=_plain).encode()
    if len(payload) > MAX_FRAME_BYTES:
        raise ValueError(
            f"a rank's report of {len(payload) >> 20} MiB is over the limit of "
            f"{MAX_FRAME_BYTES >> 20} MiB: record less data in this test"
        )
    return len(payload).to_bytes(4, "big") + payload


def _plain(value: object) -> object:
    """Users put anything on reports: numpy values keep their numbers, the rest become text."""
    to_list = getattr(value, "tolist", None)
    plain = to_list() if callable(to_list) and not isinstance(value, type) else value
    return str(value) if type(plain) is type(value) else plain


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
