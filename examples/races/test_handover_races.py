"""Whoever wins the tie, nothing may be lost: with threads, asyncio and simpy."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import handover
import pytest
import simpy

pytestmark = pytest.mark.deadline_race


def buggy(subject):
    return pytest.param(subject, marks=pytest.mark.xfail(strict=True, reason="lost at a deadline"))


@pytest.mark.parametrize("make_pool", [buggy(handover.Pool), handover.RepairedPool])
def test_a_pool_keeps_its_connection(make_pool):
    pool = make_pool()
    with ThreadPoolExecutor(1) as executor:
        borrowed = executor.submit(pool.acquire, timeout=30)
        pool.release("connection")
    assert borrowed.result() == "connection" or pool.idle == ["connection"]


@pytest.mark.parametrize("drain", [buggy(handover.drain), handover.repaired_drain])
def test_a_drain_does_the_last_job(drain):
    jobs, stop, done = queue.Queue(), threading.Event(), []
    worker = threading.Thread(target=drain, args=(jobs, stop, done))
    worker.start()
    jobs.put("last job")
    stop.set()
    worker.join(timeout=5)
    assert done == ["last job"]


@pytest.mark.parametrize("make_credits", [buggy(handover.Credits), handover.RepairedCredits])
async def test_a_credit_is_taken_or_free(make_credits):
    credits = make_credits()
    sender = asyncio.create_task(credits.take(timeout=30))
    await asyncio.sleep(1)
    credits.give()
    assert await sender + credits.free == 1


@pytest.mark.parametrize("fetch", [buggy(handover.fetch), handover.repaired_fetch])
def test_an_item_is_received_or_still_stored(fetch):
    env = simpy.Environment()
    store, received = simpy.Store(env), []

    def produce():
        yield env.timeout(5)
        yield store.put("item")

    env.process(produce())
    env.process(fetch(env, store, received))
    env.run()
    assert received + store.items == ["item"]
