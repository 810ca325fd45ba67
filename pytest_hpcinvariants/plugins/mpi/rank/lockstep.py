"""Makes Hypothesis draw the same examples on all ranks, and shrink them together.

Every rank runs its own search from one seed. After each example the ranks agree on how it
ended, and each search is shown that same ending, so all make the same next choice.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import hypothesis
import hypothesis.core
import pytest

from pytest_hpcinvariants.mpi.world import PrivateWorld

_PATIENCE_SECONDS = 3.0
_SETTINGS = "_hypothesis_internal_use_settings"  # `@settings` refuses to be applied twice


class _Ending(enum.IntEnum):
    """The highest on any rank counts for all."""

    PASSED = 0
    REJECTED = 1
    FAILED = 2
    SEARCH_OVER = 3


class _ExampleFailed(Exception):
    """Raised from one line on all ranks: Hypothesis tells failures apart by their origin."""


class _Abandon(BaseException):
    """Ends the search. Hypothesis would retry an `Exception`."""


@contextlib.contextmanager
def in_lockstep(item: pytest.Item, world: PrivateWorld, seed: int) -> Iterator[None]:
    # What --hypothesis-seed sets. It also reaches state machines and nested `@given` tests.
    core: Any = hypothesis.core
    if core.global_force_seed is None:
        core.global_force_seed = seed
    _draw_no_constants_from_modules()
    test = getattr(item, "obj", None)
    test = getattr(test, "__func__", test)
    handle = getattr(test, "hypothesis", None)
    if handle is None or world.comm is None or world.comm.size == 1:
        yield
        return
    search = _Search(world)
    inner, settings = handle.inner_test, getattr(test, _SETTINGS)
    handle.inner_test = search.wrap(inner)
    setattr(test, _SETTINGS, _without_local_choices(settings))
    try:
        yield
    except (_ExampleFailed, _Abandon) as ending:
        notes = getattr(ending, "__notes__", [])
        own = search.own_error
    except BaseException:  # a skip or a failed health check, perhaps on this rank alone
        search.agree(_Ending.SEARCH_OVER, in_trouble=True)
        raise
    else:
        search.agree(_Ending.SEARCH_OVER)
        return
    finally:
        handle.inner_test = inner
        setattr(test, _SETTINGS, settings)
    if own is not None:  # the other ranks' failure is theirs to report
        replay = f"--hypothesis-seed={core.global_force_seed} repeats this search."
        text = "\n".join([*notes, *search.remarks, replay])
        item.add_report_section("call", "Hypothesis example", text)
        own.__suppress_context__ = own.__suppress_context__ or own.__context__ is None
        raise own


@functools.cache
def _draw_no_constants_from_modules() -> None:
    """Hypothesis draws literals from the user's imported modules, which differ among ranks."""
    providers: Any = sys.modules.get("hypothesis.internal.conjecture.providers")
    if hasattr(providers, "_get_local_constants"):
        none = providers.Constants()
        providers._get_local_constants = lambda: none


def _without_local_choices(settings: hypothesis.settings) -> hypothesis.settings:
    """Drop whatever depends on one rank's clock, files or executed lines."""
    return hypothesis.settings(
        settings,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=[*settings.suppress_health_check, hypothesis.HealthCheck.too_slow],
        phases=[phase for phase in settings.phases if phase is not hypothesis.Phase.explain],
    )


class _Search:
    def __init__(self, world: PrivateWorld) -> None:
        self._world = world
        self.own_error: BaseException | None = None
        self.remarks: list[str] = []

    def wrap(self, inner: Callable[..., object]) -> Callable[..., None]:
        @functools.wraps(inner)
        def example(*args: Any, **kwargs: Any) -> None:
            own, self.own_error = _Ending.PASSED, None
            try:
                inner(*args, **kwargs)
            except hypothesis.errors.UnsatisfiedAssumption:
                own = _Ending.REJECTED
            except (Exception, pytest.fail.Exception) as error:
                own, self.own_error = _Ending.FAILED, error
            agreed = self.agree(own, in_trouble=own is _Ending.FAILED)
            if agreed is None:
                self.remarks.append(
                    f"Not shrunk, because other ranks never finished this example: {kwargs!r}"
                )
                raise _Abandon
            if agreed is _Ending.SEARCH_OVER:
                self.own_error = AssertionError(
                    "Hypothesis took different paths on different ranks. Keep the rank out of "
                    "strategies, and make the same draws and skips on all of them."
                )
                raise _Abandon
            if agreed is _Ending.REJECTED:
                hypothesis.reject()
            if agreed is _Ending.FAILED:
                raise _ExampleFailed

        return example

    def agree(self, own: _Ending, in_trouble: bool = False) -> _Ending | None:
        """None if we are in trouble and the others do not come, being stuck in a collective."""
        agreed = self._world.largest(own, _PATIENCE_SECONDS if in_trouble else math.inf)
        return None if agreed is None else _Ending(int(agreed))
