"""The `Wait` and `Test` families, and the rest of a request's life."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from pytest_hpcinvariants.sanitizer.handlers.table import Real, Table
from pytest_hpcinvariants.sanitizer.peers.channel import keep_until_done
from pytest_hpcinvariants.sanitizer.session import Session
from pytest_hpcinvariants.sanitizer.state.operations import Operation
from pytest_hpcinvariants.sanitizer.state.raw import overwrite
from pytest_hpcinvariants.sanitizer.state.records import Call, Need
from pytest_hpcinvariants.sanitizer.state.regions import Region

TABLE = Table()

Starter = Callable[[Session, Call, Callable[[], MPI.Request]], object]


class _Plan(NamedTuple):
    request: weakref.ref[MPI.Request]
    call: Call
    regions: Sequence[Region]
    start: Starter


# By the id of a persistent request. A fixture may make it in one test for use in the next.
_plans: dict[int, _Plan] = {}


def wait_for_own(
    session: Session, call: Call, operations: Sequence[Operation], status: MPI.Status | None = None
) -> None:
    """The waiting part of a blocking call. `status` is for its receive."""
    pending = list(operations)
    status = MPI.Status() if status is None else status

    def poll() -> bool:
        while pending:
            operation = pending[-1]
            assert operation.request is not None
            try:
                if not operation.request.Test(status if operation.receive else None):
                    return False
            except MPI.Exception:
                _settle(session, call, pending.pop(), status, failed=True)
                raise
            _settle(session, call, pending.pop(), status)
        return True

    try:
        session.waiting.until(call, poll, lambda: map(Operation.need, pending), True, operations)
    except BaseException:
        abandon(session, pending)
        raise


def abandon(session: Session, operations: Iterable[Operation]) -> None:
    """Clear away our own requests when their blocking call raises."""
    with session.lock:
        for operation in operations:
            request = operation.request
            assert request is not None
            if operation.receive is not None:
                request.Cancel()
            operation.is_held = False
            session.forget(operation)
            keep_until_done(request)


@TABLE.handles(MPI.Request, "Wait", "wait", "Test", "test", "Get_status", "get_status")
def complete_one(
    session: Session, call: Call, real: Real, request: MPI.Request, status: MPI.Status | None = None
) -> Any:
    return _Completion(session, call, "", [request]).run(real, (request,), status)


@TABLE.handles(
    MPI.Request, "Waitany", "waitany", "Testany", "testany", "Get_status_any", "get_status_any"
)
def complete_any(
    session: Session,
    call: Call,
    real: Real,
    cls: type,
    requests: Any,
    status: MPI.Status | None = None,
) -> Any:
    return _Completion(session, call, "any", requests).run(real, (cls, requests), status)


@TABLE.handles(
    MPI.Request,
    *(
        f"{verb}{kind}"
        for verb in ("Wait", "wait", "Test", "test", "Get_status_", "get_status_")
        for kind in ("all", "some")
    ),
)
def complete_many(
    session: Session, call: Call, real: Real, cls: type, requests: Any, statuses: Any = None
) -> Any:
    kind = "all" if call.method.endswith("all") else "some"
    # The caller's list may be too short for us, or hold one object several times.
    own: list[MPI.Status] = []
    try:
        return _Completion(session, call, kind, requests).run(real, (cls, requests), own)
    finally:
        if statuses is not None:
            for theirs, ours in zip(statuses, own, strict=False):
                overwrite(theirs, ours)
            if isinstance(statuses, list):
                statuses += own[len(statuses) :]


class _Completion:
    """One call of those families. A wait is its test, repeated until something is complete."""

    def __init__(self, session: Session, call: Call, kind: str, requests: Any) -> None:
        self._session, self._call, self._kind = session, call, kind
        self._requests = requests if hasattr(requests, "__len__") else ()
        with session.lock:
            self._operations = [session.in_flight.find(each) for each in self._requests]
        self._known = [each for each in self._operations if each is not None]
        self._meetings = [each.meeting.request for each in self._known if each.meeting]
        self._frees = not call.method.lower().startswith("get_status")
        self._result: Any = None

    def run(self, real: Real, arguments: tuple[Any, ...], status: Any) -> Any:
        session, method, kind = self._session, self._call.method, self._kind
        if not self._known:
            return real(*arguments, status)
        status = MPI.Status() if status is None else status
        is_wait, needs_all = method.lower().startswith("wait"), kind in ("", "all")
        with session.lock:
            for operation in self._known:
                if operation.incoming is not None and not operation.was_waited_for:
                    operation.incoming.look()
                operation.was_waited_for = True
                # A program that polls, or takes what comes first, must see what it always saw.
                if operation.is_held and not (is_wait and needs_all) and not operation.is_ready():
                    operation.let_go()
            if not is_wait:
                session.judge_meetings()
                self._test(real, arguments, status)
                return self._result
        if kind == "all" and not all(map(_is_plain, self._requests, self._operations)):
            return self._wait_one_by_one(status)
        test = getattr(MPI.Request, ("test" if method.islower() else "Test") + kind)
        self._until(
            lambda: (
                not (needs_all and self._is_in_meeting())
                and self._test(test, arguments[-1:], status)
            )
        )
        return self._as_wait(self._result)

    def _wait_one_by_one(self, statuses: list[MPI.Status]) -> Any:
        is_pickled = self._call.method.islower()
        test = MPI.Request.test if is_pickled else MPI.Request.Test
        parts = [_Completion(self._session, self._call, "", [each]) for each in self._requests]
        statuses += [MPI.Status() for _ in parts]
        pending = list(zip(parts, statuses, strict=True))

        def all_are_complete() -> bool:
            pending[:] = [
                (part, status)
                for part, status in pending
                if part._is_in_meeting() or not part._test(test, tuple(part._requests), status)
            ]
            return not pending

        self._until(all_are_complete)
        return [part._result[1] for part in parts] if is_pickled else True

    def _until(self, is_over: Callable[[], bool]) -> None:
        session = self._session

        def poll() -> bool:
            if session.meetings.open:
                session.judge_meetings()
                if session.findings:
                    session.raise_findings()
            return is_over()

        session.waiting.until(self._call, poll, self._needs, self._kind in ("", "all"), self._known)

    def _is_in_meeting(self) -> bool:
        """Whether the ranks have yet to compare one of these collectives."""
        return any(self._meetings) and not self._session.is_closed

    def _needs(self) -> Iterable[Need | None]:
        pairs = zip(self._requests, self._operations, strict=False)
        # One that was made in our sight and has no operation is a persistent request at rest.
        return [
            each.need() if each else None
            for request, each in pairs
            if request and (each or (MPI.Request, request.handle) not in self._session.made)
        ]

    def _test(self, test: Real, arguments: tuple[Any, ...], status: Any) -> bool:
        """Settle what completed, and say whether a wait would now return."""
        try:
            result = self._result = test(*arguments, status)
        except Exception:
            # MPI refused a message, or it could not be unpickled. Its sender may explain why.
            for index, operation in enumerate(self._operations):
                if operation is not None and operation.completed_unseen():
                    self._settle(index, status, index if self._kind != "some" else None, True)
            raise
        if self._kind == "any":
            is_over, done = result[1], [result[0]] if result[0] != MPI.UNDEFINED else []
        else:
            first = result[0] if isinstance(result, tuple) else result
            is_over = first != [] if self._kind == "some" else first
            done = list((first or ()) if self._kind == "some" else range(len(self._operations)))
        for position, index in enumerate(done if is_over else ()):
            self._settle(index, status, position)
        return bool(is_over)

    def _settle(self, index: int, status: Any, position: int | None, failed: bool = False) -> None:
        operation = self._operations[index]
        if operation is None:
            return
        if not isinstance(status, MPI.Status):
            status = status[position] if position is not None and position < len(status) else None
        if status is None and operation.receive is not None:
            self._session.forget(operation)
        else:
            _settle(self._session, self._call, operation, status, failed, self._frees)

    def _as_wait(self, result: Any) -> Any:
        is_pickled = self._call.method.islower()
        if self._kind == "any":
            return (result[0], result[2]) if is_pickled else result[0]
        return result[1] if is_pickled and self._kind != "some" else result


def _is_plain(request: MPI.Request, operation: Operation | None) -> bool:
    """Whether `Testall` will do for it.

    MPICH's fails on persistent collectives, and on kinds that we do not follow, such as a file's.
    And only a test of its own shows that a persistent request is complete: see `Operation.need`.
    """
    return not isinstance(request, MPI.Prequest) if operation else not request


@TABLE.handles(MPI.Request, "Cancel", "cancel")
def cancel(session: Session, call: Call, real: Real, request: MPI.Request) -> None:
    with session.lock:
        if operation := session.in_flight.find(request):
            operation.was_cancelled = True
            # Few libraries cancel a send, and a buffered one is complete already.
            operation.let_go()
    real(request)


@TABLE.handles(MPI.Request, "Free", "handle", "py2f", "toint")
def give_away(session: Session, call: Call, real: Real, request: MPI.Request) -> Any:
    """After these, a request can complete out of our sight."""
    with session.lock:
        if operation := session.in_flight.find(request):
            session.forget(operation)
        if request and session.made:
            session.made.pop((MPI.Request, request.handle), None)
        if call.method == "Free":
            _plans.pop(id(request), None)
    return real(request)


def make_persistent(
    session: Session,
    call: Call,
    regions: Sequence[Region],
    make: Callable[[], MPI.Request],
    start: Starter,
) -> MPI.Request:
    session.admit(call, regions, starts_now=False)
    request = make()
    key = id(request)
    _plans[key] = _Plan(weakref.ref(request, lambda _: _plans.pop(key, None)), call, regions, start)
    with session.lock:
        session.made[MPI.Request, request.handle] = (request, call, session.owner)
    return request


@TABLE.handles(MPI.Prequest, "Start")
def start_one(session: Session, call: Call, real: Real, request: MPI.Prequest) -> None:
    with session.lock:
        plan, running = _plans.get(id(request)), session.in_flight.find(request)
        if running is not None and running.is_ready():
            session.forget(running)  # it was completed unseen, or MPI will refuse the call
    if plan is None or not request:
        real(request)
        return

    def launch() -> MPI.Request:
        real(request)
        return request

    call = call._replace(method=f"{call.method} (of {plan.call.method})")
    session.admit(call, plan.regions)
    plan.start(session, call, launch)


@TABLE.handles(MPI.Prequest, "Startall")
def start_all(session: Session, call: Call, real: Real, cls: type, requests: Any) -> None:
    if not any(id(request) in _plans for request in requests):
        real(cls, requests)
        return
    for request in requests:
        start_one(session, call, MPI.Prequest.Start, request)


def _settle(
    session: Session,
    call: Call,
    operation: Operation,
    status: MPI.Status | None,
    failed: bool = False,
    frees: bool = True,
) -> None:
    if operation in session.in_flight.operations:
        session.complete(operation, call, status, failed)
        if frees:
            session.in_flight.remove(operation)
            if operation.on_completion is not None and not failed:
                operation.on_completion()
