"""A waiter's timeout collides with the completion that it waits for."""

import threading

import pytest
from group_mailbox import Mailbox, RepairedMailbox


def swap(frames):
    return {0: frames[1], 1: frames[0]}


def run_ranks(mailbox, expected=()):
    """Submit from two threads. Gives each rank's reply, or its exception if that is expected."""
    results = {}

    def rank(number):
        try:
            results[number] = mailbox.submit(number, f"from {number}")
        except expected as error:
            results[number] = error

    threads = [threading.Thread(target=rank, args=(n,), name=f"rank {n}") for n in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


@pytest.mark.xfail(strict=True, reason="the waiter does not look at 'done' again")
@pytest.mark.deadline_race
def test_the_buggy_mailbox():
    assert run_ranks(Mailbox(2, swap)) == {0: "from 1", 1: "from 0"}


@pytest.mark.deadline_race
def test_the_repaired_mailbox():
    assert run_ranks(RepairedMailbox(2, swap)) == {0: "from 1", 1: "from 0"}


@pytest.mark.deadline_race
def test_completion_wins_the_tie(deadline_race):
    results = run_ranks(RepairedMailbox(2, swap), expected=TimeoutError)
    if all(deadline.completed_first for deadline in deadline_race.injected):
        assert results == {0: "from 1", 1: "from 0"}


@pytest.mark.deadline_race
def test_a_published_error_and_the_departures_survive_the_tie(deadline_race):
    def broken_link(frames):
        raise ConnectionError("link down")

    mailbox = RepairedMailbox(2, broken_link)
    results = run_ranks(mailbox, expected=OSError)
    if all(deadline.completed_first for deadline in deadline_race.injected):
        assert [str(error) for error in results.values()] == ["link down"] * 2
        assert mailbox.departures == 2


@pytest.mark.deadline_race
def test_an_incomplete_batch_times_out_and_the_next_is_served():
    mailbox = RepairedMailbox(2, swap)
    with pytest.raises(TimeoutError, match="incomplete"):
        mailbox.submit(1, "stale")  # 30 s on the virtual clock
    assert run_ranks(mailbox) == {0: "from 1", 1: "from 0"}
