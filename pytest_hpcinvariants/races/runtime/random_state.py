"""Starts the global random generators, Python's and numpy's, alike in each schedule."""

from __future__ import annotations

import random
import sys
from typing import Any


class RandomState:
    """Holds the generators' states from before the search.

    A schedule starts from a fixed seed, so that its token replays in another process. A test that
    passes only with the states that it was given, because a wider fixture seeded them, gets those.
    """

    def __init__(self, seed: int) -> None:
        self.uses_given_states = False
        self._seed = seed
        self._given = [(generator, _state_of(generator)) for generator in _generators()]

    def reset(self) -> None:
        """Call it before each run."""
        for generator in _generators():
            generator.seed(self._seed % 2**32)
        if self.uses_given_states:
            self.restore()

    def was_drawn_from(self) -> bool:
        """Whether the last run used a generator."""
        used = repr([_state_of(generator) for generator in _generators()])
        self.reset()
        return used != repr([_state_of(generator) for generator in _generators()])

    def restore(self) -> None:
        for generator, state in self._given:
            (generator.setstate if generator is random else generator.set_state)(state)


def _generators() -> list[Any]:
    return [random, *filter(None, [sys.modules.get("numpy.random")])]


def _state_of(generator: Any) -> Any:
    return generator.getstate() if generator is random else generator.get_state()
