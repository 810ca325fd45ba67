"""Makes timeouts collide with the completions that they wait for.

The way in is the `deadline_race` marker and fixture. The back ends import asyncio and simpy,
so they are not loaded from here.
"""

from pytest_hpcinvariants.races.runtime.deadlines import InjectedDeadline

__all__ = ["InjectedDeadline"]
