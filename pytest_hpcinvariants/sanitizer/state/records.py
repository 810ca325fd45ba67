"""The plain data that ranks tell each other. Every rank here is a rank of `COMM_WORLD`."""

from __future__ import annotations

from typing import Literal, NamedTuple

from pytest_hpcinvariants.frames import format_location

#: A type signature, run-length encoded: (("float64", 3), ("int32", 1)).
Runs = tuple[tuple[str, int], ...]
#: The communicator's key, the other rank and the tag. None is a wildcard.
Envelope = tuple[int, int | None, int | None]

RAW = "byte"
PICKLE: Runs = (("pickle", 1),)


class Call(NamedTuple):
    rank: int
    method: str
    file: str
    line: int

    @property
    def location(self) -> str:
        return format_location(self.file, self.line)


class Payload(NamedTuple):
    """`count` items of `size` bytes. A collective may have a count for each rank."""

    runs: Runs | None
    size: int
    count_: int | tuple[int, ...]
    #: "C" or "F", and the shape, of a whole array for which the order matters.
    matrix: tuple[str, tuple[int, ...]] | None = None

    def items(self, rank: int = 0) -> int:
        return self.count_ if isinstance(self.count_, int) else self.count_[rank]

    def nbytes(self, rank: int = 0) -> int:
        return self.size * self.items(rank)


class Sent(NamedTuple):
    """The note that goes ahead of a message."""

    call: Call
    serial: int
    key: int
    #: Tells apart the sender's communicators that have the same key.
    alias: int
    comm_name: str
    tag: int
    payload: Payload | None
    head: bytes
    from_fixture: bool


class Collective(NamedTuple):
    """One rank's part in a collective call."""

    call: Call
    name: str
    root: int | None = None
    op: str | None = None
    sent: Payload | None = None
    received: Payload | None = None
    after_failure: bool = False


class Need(NamedTuple):
    """One thing that a blocked call waits for."""

    kind: Literal["send", "receive", "collective"]
    call: Call
    comm_name: str
    #: For a collective, the tag's place holds its number on the communicator.
    envelope: Envelope
    members: tuple[int, ...]
    #: The serial of a send that MPI might have buffered, had we let it.
    held: int | None = None


class Blocked(NamedTuple):
    """A thread in a call that returns when all its needs are met, or when any one is."""

    call: Call
    needs: tuple[Need, ...]
    needs_all: bool


class Stall(NamedTuple):
    """A rank that can do nothing by itself. With no blocked thread it has finished the test."""

    blocked: tuple[Blocked, ...]
    #: Each is here twice: with its tag, and with None.
    sends: frozenset[Envelope]
    receives: frozenset[Envelope]
    collectives: dict[int, int]
    unreceived: tuple[Sent, ...]
    calls_made: int


Kind = Literal["write", "read", "atomic write", "atomic read"]


class Access(NamedTuple):
    """A one-sided call, with the spans of bytes that it touches in its target's window."""

    call: Call
    kind: Kind
    spans: list[tuple[int, int]]


def patterns_for(envelope: Envelope) -> tuple[Envelope, ...]:
    """What a receive may be posted with, to take a message from `envelope`'s rank."""
    key, source, tag = envelope
    return envelope, (key, None, tag), (key, source, None), (key, None, None)


def accepts(pattern: Envelope, envelope: Envelope) -> bool:
    return pattern in patterns_for(envelope)
