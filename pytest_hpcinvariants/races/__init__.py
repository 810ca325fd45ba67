"""Makes timeouts collide with the completions that they wait for.

A test is run many times, each time under another *schedule*: one order of its threads, timers
and deadlines. Users come in by the `deadline_race` marker and fixture.

- `search/` decides which schedule to run next.
- `runtime/` runs one schedule, on a virtual clock.
- `backends/` put threads, asyncio and simpy under that runtime.
- `explorer` joins the three, and `judging` says whether a schedule failed.
- `native/` races the timed waits of compiled programs, and shares only the replay tokens.

The back ends import asyncio and simpy, so they are not loaded from here.
"""

from pytest_hpcinvariants.races.runtime.deadlines import InjectedDeadline

__all__ = ["InjectedDeadline"]
