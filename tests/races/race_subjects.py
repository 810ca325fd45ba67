"""Code under test. It is not in a test module, so its timed waits are raced."""

import asyncio
import dataclasses
import threading
import time
from threading import Lock
from time import monotonic, sleep


def call(function, *args, **kwargs):
    """Makes a wait one of the code under test."""
    return function(*args, **kwargs)


async def acall(function, *args, **kwargs):
    return await function(*args, **kwargs)


class Reply:
    """Looks at the clock before it looks at the value, unless it is repaired."""

    def __init__(self, repaired):
        self._changed, self._value, self._repaired = threading.Condition(), None, repaired

    def get(self, timeout):
        deadline = monotonic() + timeout
        with self._changed:
            while self._value is None:
                woken = self._changed.wait(deadline - monotonic())
                if not woken and self._value is None:
                    raise TimeoutError
                if woken and not self._repaired and monotonic() > deadline:
                    raise RuntimeError("woken too late")
            return self._value

    def put(self, value):
        with self._changed:
            self._value = value
            self._changed.notify_all()


def wait_or_raise(event, timeout):
    if not event.wait(timeout):
        raise TimeoutError


def heartbeat(stop):
    while not stop.wait(0.01):
        pass


def poll(predicate, timeout):
    deadline = time.time() + timeout
    while not predicate():
        if time.time() > deadline:
            raise TimeoutError
        sleep(0.01)


def expire_later(seconds, action):
    timer = threading.Timer(seconds, action)
    timer.start()
    return timer


@dataclasses.dataclass
class BoundEarly:
    lock: object = dataclasses.field(default_factory=Lock)
    clock = time.perf_counter

    def elapsed(self, clock=time.monotonic, *, pause=time.sleep):
        before = clock(), self.clock(), time.time_ns() / 1e9
        pause(3600)
        after = clock(), self.clock(), time.time_ns() / 1e9
        return [round(b - a) for a, b in zip(before, after, strict=True)]


async def receive_with_wait_for(future):
    return await asyncio.wait_for(future, 30)


async def receive_with_timeout(future):
    async with asyncio.timeout(30):
        return await future


async def receive_with_wait(future):
    done, _ = await asyncio.wait([future], timeout=30)
    if not done:
        raise asyncio.TimeoutError
    return future.result()


async def receive_with_call_later(future):
    timer = asyncio.get_running_loop().call_later(30, asyncio.current_task().cancel)
    try:
        return await future
    except asyncio.CancelledError:
        raise asyncio.TimeoutError from None
    finally:
        timer.cancel()


class Stopwatch:
    wall = staticmethod(time.time)

    def __init__(self):
        self.clock = monotonic
