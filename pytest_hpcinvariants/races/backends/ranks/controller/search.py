"""Picks the next schedule to run, so that every legal outcome is met, the simplest first.

A schedule that has run tells of other options for its choices. Each gives a new plan: take that
option, keep every choice that did not depend on this one, and leave the rest to their defaults.
A plan is dropped if a schedule that agrees with all of it has run already. So the order in which
independent ranks happen to act never counts as a difference.
"""

from __future__ import annotations

import heapq
import itertools
import random
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from pytest_hpcinvariants.races.backends.ranks.controller.choices import (
    LATE,
    Choice,
    Price,
    Steering,
)

_SYSTEMATIC_SHARE = 2 / 3


class _Branch(NamedTuple):
    """A plan that is yet to be written out. The lowest is run first."""

    departures: int
    serial: int
    parent: list[Choice]
    choice: Choice
    option: int


class RankSearch:
    """Gives one `Steering` after another.

    search.learn(plain)
    while (steering := search.next()) is not None:
        run(steering)
        search.learn(steering)
    """

    def __init__(self, budget: int, deadlines: int, seed: int = 0) -> None:
        self._budget, self._deadlines = budget, deadlines
        self._random = random.Random(seed)
        self._runs = 0
        self._serials = itertools.count()
        self._waiting: list[_Branch] = []
        #: Those that race a wait in test code, while that is not yet asked for.
        self._own: list[_Branch] | None = []
        #: For each (choice, option): a bit for each schedule, and each plan, that has it.
        self._seen: dict[tuple[Hashable, int], int] = {}
        self._next_bit = 1
        self._endless_loops: set[int] = set()

    @property
    def exhausted(self) -> bool:
        """Whether there is no schedule left to run."""
        return not self._endless_loops and all(map(self._is_covered, self._waiting))

    def race_own_waits(self) -> bool:
        """Race the waits in test code too, with a fresh budget. False if none has been met."""
        own, self._own, self._runs = self._own or [], None, 0
        for branch in own:
            heapq.heappush(self._waiting, branch)
        return bool(own)

    def give_up_on(self, site: int) -> None:
        """This polling loop outlasted a late message. It is not worth holding another for it."""
        self._endless_loops.add(site)

    def learn(self, steering: Steering) -> None:
        """Queue the plans that differ in one choice from the schedule just run."""
        self._runs += 1
        made = [choice for choice in steering.choices if choice.taken is not None]
        self._remember(_facts(made))
        departed = [choice for choice in made if choice.has_departed]
        for choice in made:
            if not choice.others:
                continue
            kept = [each for each in departed if not each.past & choice.bit]
            spent = sum(each.price != "free" for each in kept)
            for option, price in choice.others.items():
                if option != choice.taken and spent + (price != "free") <= self._deadlines:
                    self._queue(
                        _Branch(len(kept), next(self._serials), made, choice, option), price
                    )

    def next(self) -> Steering | None:
        """The next schedule, or None when they or the budget have run out."""
        while self._waiting and self._runs < self._budget:
            branch = self._pop()
            if self._is_covered(branch):
                continue
            self._remember(_planned_facts(branch))
            plan = {each.key: each.taken or 0 for each in _kept(branch)}
            return Steering(plan | {branch.choice.key: branch.option})
        return None

    def _queue(self, branch: _Branch, price: Price) -> None:
        if price == "own deadline" and self._own is not None:
            self._own.append(branch)
        else:
            heapq.heappush(self._waiting, branch)

    def _pop(self) -> _Branch:
        """The simplest plan. If the budget cannot cover all, its last third goes to any."""
        waiting, left = self._waiting, self._budget - self._runs
        if len(waiting) > left and self._runs >= self._budget * _SYSTEMATIC_SHARE:
            index = self._random.randrange(len(waiting))
            waiting[index], waiting[-1] = waiting[-1], waiting[index]
            return waiting.pop()
        return heapq.heappop(waiting)

    def _is_covered(self, branch: _Branch) -> bool:
        if branch.option == LATE and branch.choice.site in self._endless_loops:
            return True
        agreeing = -1
        for fact in _planned_facts(branch):
            agreeing &= self._seen.get(fact, 0)
            if not agreeing:
                return False
        return True

    def _remember(self, facts: Iterable[tuple[Hashable, int]]) -> None:
        for fact in facts:
            self._seen[fact] = self._seen.get(fact, 0) | self._next_bit
        self._next_bit <<= 1


def _kept(branch: _Branch) -> list[Choice]:
    return [each for each in branch.parent if not each.past & branch.choice.bit]


def _facts(choices: Iterable[Choice]) -> list[tuple[Hashable, int]]:
    return [(each.meaning, each.taken or 0) for each in choices if each.meaning is not None]


def _planned_facts(branch: _Branch) -> list[tuple[Hashable, int]]:
    choice = branch.choice
    name = choice.key if branch.option == LATE else choice.meaning or choice.key
    return [(name, branch.option), *_facts(_kept(branch))]
