"""What a rank and the controller say to each other during a search.

    rank                                    controller
    EndStep ("I am ready")             -->
                                       <--  BeginOrder
    SendStep, ReceiveStep, ...         -->                    no answer: the rank goes on
    WaitStep, PollStep, SleepStep, ... -->
                                       <--  Answer, or StopOrder if the schedule cannot go on
    EndStep                            -->
                                       <--  BeginOrder again, or at last a ResultOrder

A rank sends lists of steps. A blocking `Recv`, for one, is a `ReceiveStep` and a `WaitStep`.
All ranks are numbered as in `COMM_WORLD`, and all times are nanoseconds since the schedule began.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, get_args

from pytest_hpcinvariants.races.runtime.origins import Origin

#: As a source or a tag: any will do.
ANY = -1

SendMode = Literal["standard", "synchronous", "buffered"]
Which = Literal["all", "any", "some"]
#: An exception is in the marker's `allow`, or is meant for pytest (a skip), or is any other.
#: One that the code raises on purpose is a timeout if it comes straight from a wait.
ErrorKind = Literal["timeout", "perhaps a timeout", "for pytest", "failure"]


@dataclasses.dataclass
class Step:
    """Something that a rank does, at this line of the user's code."""

    origin: Origin


@dataclasses.dataclass
class SendStep(Step):
    """Posts a send. Each rank numbers its own requests."""

    request: int
    comm: str
    dest: int
    tag: int
    mode: SendMode
    #: The packed or pickled bytes, in base64.
    payload: str


@dataclasses.dataclass
class ReceiveStep(Step):
    """Posts a receive, or a blocking probe, which does not take the message."""

    request: int
    comm: str
    source: int
    tag: int
    takes: bool


@dataclasses.dataclass
class CollectiveStep(Step):
    """Posts a request that is complete when all `size` members have come to this collective."""

    request: int
    comm: str
    size: int
    name: str
    #: Whether the rank goes on meanwhile, and is to be told when to start the real call.
    starts_later: bool = False


@dataclasses.dataclass
class NullStep(Step):
    """Posts a request that is complete already, as one with `PROC_NULL` is."""

    request: int


@dataclasses.dataclass
class CancelStep(Step):
    """Cancels a receive."""

    request: int


@dataclasses.dataclass
class WaitStep(Step):
    """Waits for all, any or some of these requests."""

    requests: list[int]
    which: Which


@dataclasses.dataclass
class GateStep(WaitStep):
    """Waits at a collective, which the rank then makes on real MPI."""


@dataclasses.dataclass
class LoopStep(Step):
    """A step that a rank may well repeat while it waits."""

    #: Stands for the call's arguments and the lines that led to it.
    site: int
    #: Whether the rank's variables have changed since it was last at this site.
    has_changed: bool


@dataclasses.dataclass
class PollStep(LoopStep):
    """Asks whether requests are complete. `Get_status` asks without releasing them."""

    requests: list[int]
    which: Which
    releases: bool


@dataclasses.dataclass
class IprobeStep(LoopStep):
    """Asks whether a message is there. `Improbe` also takes it."""

    comm: str
    source: int
    tag: int
    takes: bool


@dataclasses.dataclass
class SleepStep(LoopStep):
    """Sleeps."""

    duration: int


@dataclasses.dataclass
class ClockStep(Step):
    """Has read the clock, and perhaps compared it with a deadline that is still ahead."""

    time: int
    #: When that deadline was set, and when it comes.
    deadline: tuple[int, int] | None


@dataclasses.dataclass
class ErrorStep(Step):
    """The test or a fixture has raised."""

    name: str
    text: str
    kind: ErrorKind


@dataclasses.dataclass
class RefusalStep(Step):
    """Does something that the search does not control, such as "makes a one-sided call"."""

    what: str


@dataclasses.dataclass
class IdleStep(Step):
    """Has had no answer for a while. It lets the controller notice a rank that is stuck."""


@dataclasses.dataclass
class EndStep(Step):
    """Has finished the schedule, and is ready for the next."""

    #: Whether the run drew from a global random generator. Only looked at after an error.
    drew_random: bool = False
    #: Where a loop slept while a thread that the run had started was alive.
    slept_beside_thread: Origin | None = None


@dataclasses.dataclass
class CensusStep(Step):
    """What a rank saw when the test ran as usual, before a search that no marker asked for."""

    has_passed: bool
    #: The first thing that the search could not control.
    refusal: str | None
    #: The messages that its Python code sent, less those it received. None if that is not known.
    balance: int | None
    seconds: float


@dataclasses.dataclass
class BeginOrder:
    """Run the test once."""

    buffers_sends: bool
    #: Start the global random generators as the test found them, and not from the marker's seed.
    keeps_random_state: bool
    #: What `time.time_ns()` and `time.monotonic_ns()` give at the start, alike on all ranks.
    wall_start: int
    monotonic_start: int


@dataclasses.dataclass
class Answer:
    """Lets a rank go on from a step at which it waits."""

    #: For each request that is complete: its index, then a receive's source, tag and payload.
    #: Those are None for a send, and for a receive that was cancelled.
    completed: list[tuple[int, int | None, int | None, str | None]]
    time: int
    #: How much of `time` was injected, which guards do not count.
    jumped: int
    #: The fields of each `InjectedDeadline` that the rank has not yet heard of.
    injected: list[tuple[str, str, bool]]


@dataclasses.dataclass
class ProceedOrder:
    """Make the real call for this collective now, as its other members do. It is no answer."""

    request: int


@dataclasses.dataclass
class StopOrder:
    """Unwind the test: this schedule is over."""


@dataclasses.dataclass
class ResultOrder:
    """The search is over. Each rank is told what it is to report."""

    #: The fields of the search's `SearchOutcome`. Only one rank gets them, to count them once.
    figures: dict[str, Any] | None = None
    #: Why an unmarked test was not searched, for the same rank: a rule, and a line of detail.
    not_searched: tuple[str, str] | None = None
    #: A finding to raise or to warn of, as JSON.
    finding: dict[str, Any] | None = None
    #: Raise the last schedule's exception as it is: it owes nothing to the search.
    raises_own: bool = False


Order = BeginOrder | Answer | ProceedOrder | StopOrder | ResultOrder

_STEPS = [*Step.__subclasses__(), *LoopStep.__subclasses__(), GateStep]
_CLASSES = {cls.__name__: cls for cls in [*_STEPS, *get_args(Order)]}


def encode(message: Step | Order) -> list[Any]:
    """As JSON data: `encode(StopOrder())` is `["StopOrder"]`."""
    return [type(message).__name__, *vars(message).values()]


def decode_step(data: list[Any]) -> Step:
    """The step that `encode` was given."""
    step: Step = _CLASSES[data[0]](Origin(*data[1]), *data[2:])
    return step


def decode_order(data: list[Any]) -> Order:
    """The order that `encode` was given."""
    order: Order = _CLASSES[data[0]](*data[1:])
    return order
