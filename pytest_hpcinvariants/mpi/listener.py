"""The controller's listening sockets, which admit this run's ranks and nobody else."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hmac
import os
import secrets
import selectors
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable

from pytest_hpcinvariants.mpi.channel import NONCE_BYTES, PROOF_BYTES, Connection, proof

_SPARE_HANDSHAKES = 64
_MAX_FOLDER_BYTES = 70  # a socket's whole path may have about 100
_SIOCGIFADDR = 0x8915


@dataclasses.dataclass
class _Handshake:
    nonce: bytes = dataclasses.field(default_factory=lambda: os.urandom(NONCE_BYTES))
    received: bytes = b""


class Listener:
    """A socket in a private folder and, only if ranks may be on other hosts, a TCP port.

    It never blocks and reads 48 bytes at most from a stranger, so a port scan costs nothing.
    """

    def __init__(self, size: int, tcp: bool) -> None:
        self.secret = secrets.token_hex(32)
        self._max_handshakes = 2 * size + _SPARE_HANDSHAKES
        self._handshakes: dict[socket.socket, _Handshake] = {}
        self._selector: selectors.BaseSelector | None = None
        fits = len(os.fsencode(tempfile.gettempdir())) <= _MAX_FOLDER_BYTES
        self._folder = tempfile.mkdtemp(prefix="hpcinv-", dir=None if fits else "/tmp")
        self.addresses = [f"{self._folder}/socket"]
        self._servers = [socket.create_server(self.addresses[0], family=socket.AF_UNIX)]
        if tcp:
            self._servers.append(socket.create_server(("", 0)))
            port = self._servers[-1].getsockname()[1]
            self.addresses += [f"{host}:{port}" for host in _own_hosts()]
        for server in self._servers:
            server.listen(self._max_handshakes)
            server.setblocking(False)

    def serve(self, selector: selectors.BaseSelector, admit: Callable[[Connection], None]) -> None:
        """Register with a loop that calls each ready key's `data`."""
        self._selector = selector

        def accept(server: socket.socket) -> None:
            with contextlib.suppress(OSError):
                sock = server.accept()[0]
                sock.setblocking(False)
                if len(self._handshakes) >= self._max_handshakes:
                    self._forget(next(iter(self._handshakes))).close()
                self._handshakes[sock] = _Handshake()
                selector.register(sock, selectors.EVENT_READ, lambda: self._advance(sock, admit))

        for server in self._servers:
            selector.register(server, selectors.EVENT_READ, lambda s=server: accept(s))

    def close(self) -> None:
        for sock in [*self._handshakes, *self._servers]:
            self._forget(sock).close()
        self._servers = []
        shutil.rmtree(self._folder, ignore_errors=True)

    def disown(self) -> None:
        """Close the sockets in a process that will not serve, and leave the folder be."""
        for server in self._servers:
            server.close()

    def _advance(self, sock: socket.socket, admit: Callable[[Connection], None]) -> None:
        state = self._handshakes.get(sock)
        if state is None:
            return
        wanted = NONCE_BYTES if len(state.received) < NONCE_BYTES else NONCE_BYTES + PROOF_BYTES
        try:
            chunk = sock.recv(wanted - len(state.received))
            state.received += chunk
            if chunk and len(state.received) == NONCE_BYTES:
                sock.sendall(proof(self.secret, "controller", state.received) + state.nonce)
        except OSError:
            chunk = b""
        if not chunk:
            self._forget(sock).close()
        elif len(state.received) == NONCE_BYTES + PROOF_BYTES:
            self._forget(sock)
            expected = proof(self.secret, "rank", state.nonce)
            if hmac.compare_digest(state.received[NONCE_BYTES:], expected):
                admit(Connection(sock))
            else:
                sock.close()

    def _forget(self, sock: socket.socket) -> socket.socket:
        self._handshakes.pop(sock, None)
        if self._selector is not None:
            self._selector.unregister(sock)
        return sock


def _own_hosts() -> list[str]:
    """Names by which other hosts may know this one. Its own name need not resolve there."""
    hosts = [socket.gethostname()]
    if sys.platform == "linux":
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            for _, interface in socket.if_nameindex():
                with contextlib.suppress(OSError):  # it has no IPv4 address
                    request = interface.encode().ljust(40, b"\0")
                    hosts.append(socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24]))
    return [host for host in hosts if not host.startswith("127.")]
