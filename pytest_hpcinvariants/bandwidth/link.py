"""A simpy device that keeps its ceiling, to adopt as a model or to compare one against.

It shares its limit equally among the transfers that are sending, at O(log n) an event.
"""

from __future__ import annotations

import collections
import heapq
import itertools
import numbers
from collections.abc import Callable
from typing import Any, cast

import simpy

from pytest_hpcinvariants.bandwidth.ceiling import parse_limit
from pytest_hpcinvariants.units import Quantity, parse_duration, parse_size


class SharedLink:
    """A transfer queues for one of `concurrency` slots, waits `latency`, then shares `limit`.

    All transfers that are sending get an equal share. Simulated time is in seconds::

        link = SharedLink(env, "100 GiB/s", latency="20 ms", concurrency=1000)
        yield link.transfer("2 GiB")
    """

    def __init__(
        self,
        env: simpy.Environment,
        limit: Quantity,
        latency: Quantity = 0.0,
        concurrency: int | None = None,
    ) -> None:
        if concurrency is not None and (
            not isinstance(concurrency, numbers.Integral) or concurrency < 1
        ):
            raise ValueError(f"concurrency={concurrency!r}: give 1 or more, or None for no bound")
        self._env = env
        self._limit = parse_limit(limit)
        self._latency = parse_duration(latency, "latency")
        self._concurrency = concurrency
        self._admitted = 0
        self._queue: collections.deque[tuple[float, simpy.Event]] = collections.deque()

        # Every sender gets the same bytes, so one counter, `_share`, tracks them all, and a
        # transfer ends when the counter reaches the mark that it was given on joining.
        self._share = 0.0
        self._senders: list[tuple[float, int, simpy.Event]] = []
        self._tickets = itertools.count()
        # `_share` is true at `_elapsed` seconds after `_epoch`. Kept apart from `env.now`, this
        # time holds digits that a large clock rounds away, so errors do not add up.
        self._epoch = env.now
        self._elapsed = 0.0
        self._timer: simpy.Event | None = None

    def transfer(self, nbytes: Quantity) -> simpy.Event:
        """Start a transfer, and return the event of its end, as in `yield link.transfer(4096)`."""
        done = self._env.event()
        self._queue.append((parse_size(nbytes, "nbytes"), done))
        self._admit(self._env.now, 0.0)
        return done

    def _admit(self, epoch: float, elapsed: float) -> None:
        if self._queue and self._admitted != self._concurrency:
            self._admitted += 1
            ready = elapsed + self._latency
            self._timeout_at(epoch, ready, (epoch, ready, *self._queue.popleft()), self._join)

    def _join(self, waited: simpy.Event) -> None:
        epoch, elapsed, size, done = cast(Any, waited.value)
        passed = (epoch - self._epoch) + (elapsed - self._elapsed)
        if passed > 0 and self._senders:
            self._share += passed * self._limit / len(self._senders)
            self._elapsed += passed
        elif passed > 0:
            self._share, self._epoch, self._elapsed = 0.0, epoch, elapsed
        heapq.heappush(self._senders, (self._share + size, next(self._tickets), done))
        self._set_timer()

    def _set_timer(self) -> None:
        mark = max(self._senders[0][0], self._share)
        due = self._elapsed + (mark - self._share) * len(self._senders) / self._limit
        self._timer = self._timeout_at(self._epoch, due, (mark, due), self._finish)

    def _timeout_at(
        self, epoch: float, elapsed: float, value: object, then: Callable[[simpy.Event], None]
    ) -> simpy.Event:
        timeout = self._env.timeout(max(elapsed - (self._env.now - epoch), 0.0), value)
        timeout.callbacks.append(then)
        return timeout

    def _finish(self, timer: simpy.Event) -> None:
        if timer is not self._timer:
            return  # simpy cannot cancel a timeout, so one that a newcomer outdated still fires.
        # Jumping to the mark ends at least one transfer, whatever the rounding: no livelock.
        self._share, self._elapsed = cast(Any, timer.value)
        while self._senders and self._senders[0][0] <= self._share:
            heapq.heappop(self._senders)[2].succeed()
            self._admitted -= 1
            self._admit(self._epoch, self._elapsed)
        if self._senders:
            self._set_timer()
