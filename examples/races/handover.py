"""Four ways to lose something at a deadline, each with its repair."""

import asyncio
import collections
import contextlib
import queue
import threading


class Pool:
    """Hands a returned connection straight to the longest waiter."""

    def __init__(self):
        self.idle = []
        self._lock = threading.Lock()
        self._waiters = collections.deque()

    def acquire(self, timeout):
        """A connection, or None if none came in time."""
        with self._lock:
            if self.idle:
                return self.idle.pop()
            slot, filled = [], threading.Event()
            self._waiters.append((slot, filled))
        if filled.wait(timeout):
            return slot[0]
        with self._lock:
            with contextlib.suppress(ValueError):
                self._waiters.remove((slot, filled))
            return self._after_timeout(slot)

    def release(self, connection):
        with self._lock:
            if not self._waiters:
                self.idle.append(connection)
                return
            slot, filled = self._waiters.popleft()
            slot.append(connection)
            filled.set()

    def _after_timeout(self, slot):
        return None  # The bug: a connection may have been put in the slot meanwhile.


class RepairedPool(Pool):
    def _after_timeout(self, slot):
        return slot[0] if slot else None


def drain(jobs, stop, done):
    while True:
        try:
            done.append(jobs.get(timeout=0.1))
        except queue.Empty:
            if stop.is_set():  # The bug: a last job may have come since the timeout.
                return


def repaired_drain(jobs, stop, done):
    while True:
        stopping = stop.is_set()
        try:
            done.append(jobs.get(timeout=0.1))
        except queue.Empty:
            if stopping:
                return


class Credits:
    """Flow control for an asyncio sender: a returned credit goes to the longest waiter."""

    def __init__(self):
        self.free = 0
        self._waiters = collections.deque()

    async def take(self, timeout):
        if self.free:
            self.free -= 1
            return True
        granted = asyncio.get_running_loop().create_future()
        self._waiters.append(granted)
        done, _ = await asyncio.wait([granted], timeout=timeout)
        if not done:
            await self._log_timeout()
            return self._give_up(granted)
        return True

    def give(self):
        while self._waiters:
            if not (granted := self._waiters.popleft()).done():
                granted.set_result(None)
                return
        self.free += 1

    async def _log_timeout(self):
        await asyncio.sleep(0)

    def _give_up(self, granted):
        granted.cancel()  # The bug: too late, if the credit came while the timeout was logged.
        return False


class RepairedCredits(Credits):
    def _give_up(self, granted):
        return not granted.cancel()


def fetch(env, store, received):
    request = store.get()
    result = yield request | env.timeout(5)
    if request in result:
        received.append(request.value)
    else:
        request.cancel()  # The bug: the store may already have given this request the item.


def repaired_fetch(env, store, received):
    request = store.get()
    yield request | env.timeout(5)
    if request.triggered:
        received.append(request.value)
    else:
        request.cancel()
