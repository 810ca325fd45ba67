import contextlib
import os
import selectors
import socket
import threading

import pytest

from pytest_hpcinvariants.mpi import channel
from pytest_hpcinvariants.mpi.listener import Listener
from pytest_hpcinvariants.mpi.supervisor.messages import Hello


@contextlib.contextmanager
def serving(tcp):
    listener, admitted, stop = Listener(size=1, tcp=tcp), [], threading.Event()
    arrived = threading.Semaphore(0)

    def admit(connection):
        admitted.append(connection)
        arrived.release()

    def loop():
        while not stop.is_set():
            for key, _ in selector.select(0.01):
                key.data()

    with selectors.DefaultSelector() as selector:
        listener.serve(selector, admit)
        thread = threading.Thread(target=loop)
        thread.start()
        try:
            yield listener, admitted, arrived
        finally:
            stop.set()
            thread.join()
            listener.close()
            for connection in admitted:
                connection.socket.close()


def test_on_one_host_there_is_only_a_private_socket():
    with serving(tcp=False) as (listener, _, _):
        (path,) = listener.addresses
        assert os.stat(path.rpartition("/")[0]).st_mode & 0o077 == 0  # noqa: PTH116
    assert not os.path.exists(path)  # noqa: PTH110


def test_strangers_are_kept_out_and_disturb_nobody():
    with serving(tcp=True) as (listener, admitted, arrived), contextlib.ExitStack() as stack:
        port = int(listener.addresses[-1].rpartition(":")[2])
        for payload in [b"GET / HTTP/1.1\r\n" * 10, b"\xff" * 20, *[b""] * 100]:
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(payload)
        with pytest.raises(ConnectionError, match="not the pytest that started us"):
            channel.connect([f"127.0.0.1:{port}"], "another secret")

        rank, address = channel.connect(["/no/such/socket", f"127.0.0.1:{port}"], listener.secret)
        stack.callback(rank.socket.close)
        rank.send(Hello("token", "rank"))
        assert arrived.acquire(timeout=60)
        assert address == f"127.0.0.1:{port}"
        assert [connection.receive() for connection in admitted] == [Hello("token", "rank")]


def test_posting_never_waits_for_the_reader():
    near, far = socket.socketpair()
    with near, far:
        sender, receiver = channel.Connection(near), channel.Connection(far)
        message, received = Hello("x" * 5_000_000, "rank"), []
        assert not sender.post(channel.encode(message))
        while not received:
            sender.post()
            received = receiver.receive_ready()
        assert received == [message]


def test_an_oversized_frame_ends_the_connection_before_it_is_read():
    near, far = socket.socketpair()
    with near, far:
        far.sendall((channel.MAX_FRAME_BYTES + 1).to_bytes(4, "big"))
        with pytest.raises(EOFError, match="over the limit"):
            channel.Connection(near).receive()
