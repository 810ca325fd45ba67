"""Passive-target epochs: `Lock`, `Flush` and `Unlock`, for one target or for all."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from mpi4py import MPI

from pytest_hpcinvariants import calls
from pytest_hpcinvariants.sanitizer.handlers.one_sided import complete_calls
from pytest_hpcinvariants.sanitizer.peers.windows import Window
from pytest_hpcinvariants.sanitizer.rules import epochs as rules
from pytest_hpcinvariants.sanitizer.session import Session
from pytest_hpcinvariants.sanitizer.state.epochs import ALL, HeldLock, Opening
from pytest_hpcinvariants.sanitizer.state.records import Caller, Need


def lock(session: Session, call: Caller, event: calls.WindowCall, known: Window) -> None:
    target, is_exclusive = _target(event), event.lock_type == MPI.LOCK_EXCLUSIVE
    session.findings.add(rules.opening(call, known.epochs, target))
    session.findings.raise_errors()
    is_checked = not event.assertion & MPI.MODE_NOCHECK
    taken = []
    try:
        for rank in _ranks(known, target) if is_checked else ():
            _take(session, call, known, rank, is_exclusive)
            taken.append(rank)
        session.proceed(event)
    except BaseException:
        for rank in taken:
            known.release(rank)
        raise
    for rank in taken:
        for was_exclusive in (True, False) if is_exclusive else (True,):
            session.history.acquire(("lock", known.comm.key, rank, was_exclusive))
    opening = Opening(call, session.progress.fixture)
    known.epochs.locks[target] = HeldLock(opening, is_exclusive, is_checked)
    known.epochs.fence = None


def flush(session: Session, call: Caller, event: calls.WindowCall, known: Window) -> None:
    session.findings.add(rules.flush(call, known.epochs, _target(event)))
    session.findings.raise_errors()
    session.proceed(event)
    complete_calls(session, call, event.win, _target(event))


def unlock(session: Session, call: Caller, event: calls.WindowCall, known: Window) -> None:
    target = _target(event)
    if target not in known.epochs.locks:
        session.findings.add(rules.nothing_to_close(call, "Lock_all" if target is ALL else "Lock"))
        session.findings.raise_errors()
    session.proceed(event)
    complete_calls(session, call, event.win, target)
    _release(session, known, target)


def unlock_everything(session: Session, win: MPI.Win, known: Window) -> None:
    for target in list(known.epochs.locks):
        win.Unlock_all() if target is None else win.Unlock(target)
        _release(session, known, target)


def _take(session: Session, call: Caller, known: Window, rank: int, is_exclusive: bool) -> None:
    table, envelope = known.locks, (known.comm.key, known.comm.members[rank], int(is_exclusive))
    if table is not None:
        need = Need("lock", call, known.comm.name, envelope, known.comm.members)
        session.waiting.until(call, lambda: table.try_lock(rank, is_exclusive), lambda: [need])
        known.held[rank] = is_exclusive


def _release(session: Session, known: Window, target: int | None) -> None:
    held = known.epochs.locks.pop(target, None)
    for rank in _ranks(known, target) if held and held.is_checked else ():
        session.history.release(("lock", known.comm.key, rank, held.is_exclusive))  # type: ignore[union-attr]
        known.release(rank)


def _target(event: calls.WindowCall) -> int | None:
    return ALL if event.rank is None else operator.index(event.rank)


def _ranks(known: Window, target: int | None) -> Sequence[int]:
    return range(len(known.places)) if target is None else [target]
