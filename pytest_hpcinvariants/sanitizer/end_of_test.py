"""The end of a test: waits for the other ranks, lists what is left, and clears it away."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections.abc import Collection, Iterator

from mpi4py import MPI

from pytest_hpcinvariants.findings import Finding, is_ignored
from pytest_hpcinvariants.sanitizer.peers.channel import keep_until_done, sends_are_done
from pytest_hpcinvariants.sanitizer.peers.matching import is_waiting
from pytest_hpcinvariants.sanitizer.peers.stalls import other_threads_are_idle
from pytest_hpcinvariants.sanitizer.rules.leftovers import Leftover, tallied
from pytest_hpcinvariants.sanitizer.rules.wording import describe
from pytest_hpcinvariants.sanitizer.session import Session
from pytest_hpcinvariants.sanitizer.state.communicators import Communicator, with_key
from pytest_hpcinvariants.sanitizer.state.fixtures import Kept
from pytest_hpcinvariants.sanitizer.state.operations import Operation
from pytest_hpcinvariants.sanitizer.state.records import Call, Collective, Sent

# A longer message may be read from its sender's buffer, which may be gone.
_MAX_DISCARDED_BYTES = 1024
_MOMENT_SECONDS = 2.0

# What MPI may still write to, from tests that left it in no state to go on.
_never_freed: list[object] = []


@dataclasses.dataclass
class Ending:
    findings: list[Finding] = dataclasses.field(default_factory=list)
    leftovers: list[Leftover] = dataclasses.field(default_factory=list)
    #: Messages or collectives remain that would disturb a later test.
    is_dirty: bool = False
    has_half_a_collective: bool = False


def announce_failure(session: Session) -> None:
    """From now on the runner deals with ranks that wait for this one.

    After a deadlock in a collective the ranks still end together, and finish its meeting. Under
    a bare `mpiexec` they are not replaced, and the next test's collective would join it.
    """
    with session.lock:
        if not (session.has_failed or session.is_closed or MPI.Is_finalized()):
            session.has_failed = True
            if not session.waiting.owes_meeting:
                session.channel.tell(range(session.channel.comm.size), "ended", None)


def end(session: Session, keepers: Collection[object]) -> Ending:
    """`keepers` are the fixtures that outlive the test, and their values."""
    if MPI.Is_finalized():
        session.is_closed = True
        return Ending(session.unreported())
    all_ended = (not session.has_failed or session.waiting.owes_meeting) and _await_others(session)
    with session.lock:
        session.is_closed = True
        for operation in session.in_flight.unseen_completions():
            session.forget(operation)
        session.judge_meetings()
        session.channel.drain()
        session.matcher.pair_all()
        ending = Ending(session.unreported())
        kept = Kept(keepers)
        leftovers = [
            *_end_requests(session, kept, ending),
            *_end_messages(session, ending, all_ended),
            *(
                Leftover("handle-leak", call, "made it")
                for made, call, owner in session.made.values()
                if made and not kept.has(made, owner)
            ),
        ]
        unfinished = session.meetings.unfinished()
        ending.has_half_a_collective = bool(unfinished)
        ending.is_dirty |= ending.has_half_a_collective
        explained = {each.call for each in leftovers}
        leftovers += [
            Leftover("request-leak", meeting.call, "was left half done")
            for meeting in unfinished
            if meeting.call not in explained and meeting.call.method
        ]
        all_sent = sends_are_done()  # also frees them, or MPICH complains of them at exit
        if all_ended and not session.has_failed:
            ending.leftovers = tallied(leftovers)
        else:
            ending.is_dirty |= not all_sent
        if ending.is_dirty:
            _never_freed.append(session)
        return ending


def _await_others(session: Session) -> bool:
    """False if one has failed. Meanwhile those that wait for this rank can find that out."""
    size, meetings = session.channel.comm.size, session.meetings

    def all_ended() -> bool:
        session.channel.drain()
        return len(session.ended) == size or None in session.ended.values()

    with session.lock:
        abandoned = [(each.comm.key, each.number) for each in meetings.abandoned]
        entered = dict(meetings.entered)
        session.channel.tell(range(size), "ended", (entered, abandoned))
    session.waiting.until(None, all_ended, list)
    endings = {rank: note for rank, note in session.ended.items() if note is not None}
    if len(endings) < size:
        return False
    # After a deadlock in a collective, joining its meeting leaves nothing half done.
    left = {meeting for _, abandoned in endings.values() for meeting in abandoned}
    for key, number in left:
        if meetings.entered[key] == number - 1 and len(comms := with_key(key)) == 1:
            part = Collective(Call(session.rank, "", "", 0), "")
            meetings.abandoned.append(meetings.enter(comms[0], part))
    will_end = [
        meeting.request
        for meeting in (*meetings.open, *meetings.abandoned)
        if all(
            endings[rank][0].get(meeting.comm.key, 0)
            >= meeting.number - ((meeting.comm.key, meeting.number) in left)
            for rank in meeting.comm.members
        )
    ]
    _complete_briefly(will_end)
    return True


def _complete_briefly(requests: list[MPI.Request]) -> None:
    """For requests that should need only a moment, but that must not hang us if they do not."""
    deadline = time.monotonic() + _MOMENT_SECONDS
    while not all(each.Get_status() for each in requests) and time.monotonic() < deadline:
        os.sched_yield()


def _end_requests(session: Session, kept: Kept, ending: Ending) -> Iterator[Leftover]:
    for operation in list(session.in_flight.operations):
        request, thread = operation.request, operation.thread
        is_in_use = thread.is_alive() and thread is not threading.current_thread()
        if request is not None and not is_in_use and not kept.has(request, operation.owner):
            yield Leftover("request-leak", operation.call, "started it")
            if not is_ignored("request-leak"):
                _dispose(session, operation, request, ending)
        session.forget(operation)


def _dispose(session: Session, operation: Operation, request: MPI.Request, ending: Ending) -> None:
    """Keep a leaked request from taking a later test's message, or writing to freed memory."""
    if operation.receive is not None and not operation.is_ready():
        request.Cancel()
    elif operation.meeting is not None:
        ending.is_dirty |= session.has_failed
    operation.let_go()
    if not operation.is_ready():
        keep_until_done(request)


def _end_messages(session: Session, ending: Ending, all_ended: bool) -> Iterator[Leftover]:
    for message, receive in session.matched.values():
        if message:
            yield Leftover("request-leak", receive.call, "matched a message that was not received")
    may_be_received = not other_threads_are_idle([threading.get_ident()])
    for note in list(session.matcher.unpaired()):
        name = (note.call.rank, note.serial)
        live = with_key(note.key)
        holder = next((comm for comm in live if is_waiting(note, comm)), None)
        was_freed = note.key in session.freed_keys and not live and name not in session.taken
        if note.from_fixture or may_be_received or is_ignored("unreceived-message"):
            continue
        if holder or was_freed or name in session.waiting.released:
            ending.is_dirty |= not (all_ended and holder and _discard(note, holder))
            what = f"{describe(note.payload)} to rank {session.rank}"
            remark = f"sent {what} with tag {note.tag} on {note.comm_name}"
            yield Leftover("unreceived-message", note.call, remark, session.rank)


def _discard(note: Sent, comm: Communicator) -> bool:
    status = MPI.Status()
    source = comm.rank_of[note.call.rank]
    if not comm.comm.Iprobe(source, note.tag, status) or status.count > _MAX_DISCARDED_BYTES:
        return False
    comm.comm.Recv(bytearray(status.count), source, note.tag)
    return True
