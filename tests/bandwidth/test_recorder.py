import asyncio
import math
import threading
import time

import pytest
import simpy

from pytest_hpcinvariants.bandwidth import Ceiling, Recorder, SharedLink, Transfers


@pytest.fixture
def recorder():
    return Recorder(Ceiling("1 MB/s"))


@pytest.mark.parametrize(("real_limit", "ok"), [("1 MB/s", True), ("1.01 MB/s", False)])
def test_simpy_processes_are_timed_around_a_yield(recorder, real_limit, ok):
    env = simpy.Environment()
    link = SharedLink(env, real_limit)
    recorder.use_clock(env)

    def client():
        with recorder.transfer("1 MB"):
            yield link.transfer("1 MB")

    for _ in range(3):
        env.process(client())
    env.run()
    report = recorder.check()
    assert report.ok == ok
    assert report.window == (0, env.now)
    assert ok or "test_recorder.py:" in str(report)


def test_simpy_on_the_wall_clock_is_refused(recorder):
    env = simpy.Environment()

    def client():
        with recorder.transfer(1):
            yield env.timeout(1)

    env.process(client())
    with pytest.raises(ValueError, match=r"call bandwidth.use_clock\(env\)"):
        env.run()


@pytest.mark.parametrize(("nbytes", "ok"), [(1000, True), (10**9, False)])
def test_tasks_are_timed_around_an_await(recorder, nbytes, ok):
    async def send():
        with recorder.transfer(nbytes):
            await asyncio.sleep(0.01)

    async def main():
        await asyncio.gather(send(), send(), send())

    asyncio.run(main())
    assert recorder.check().ok == ok


@pytest.mark.parametrize(("nbytes", "ok"), [(100, True), (10**9, False)])
def test_threads_share_the_wall_clock(recorder, nbytes, ok):
    def send():
        with recorder.transfer(nbytes):
            time.sleep(0.002)

    before = time.perf_counter()
    threads = [threading.Thread(target=send) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    report = recorder.check()
    assert report.ok == ok
    assert before < report.window[0] < report.window[1] < time.perf_counter()
    assert ok or len(report.indices) == 8


def test_keys_records_and_added_transfers_count_together(recorder):
    recorder.use_clock(iter([0.0, 1.0]).__next__)
    recorder.begin("a", 400_000)
    recorder.end("a")
    recorder.record("400 kB", 0, "1000 ms")
    assert recorder.check().ok
    recorder.add(Transfers([0], [1], [400_000]))
    assert recorder.check().excess_bytes == 200_000


def test_a_floor_owns_up_to_the_bytes_that_it_cannot_see():
    recorder = Recorder(Ceiling(100, floor=90))
    recorder.record(100, 0, 2)
    assert "missing from this rate" not in str(recorder.check())
    recorder.begin("the other half of the link", 1000)
    assert "missing from this rate" in str(recorder.check())


def test_open_cancelled_and_failed_transfers_are_left_out_and_counted(recorder, rules):
    recorder.begin("open", 10**12)
    recorder.begin("cancelled", 10**12)
    recorder.cancel("cancelled")
    with pytest.raises(KeyError), recorder.transfer(10**12):
        raise KeyError
    assert rules(recorder.check()) == ["nothing-checked"]
    assert "Left out: 3 transfers" in str(recorder.check())
    recorder.record(1, 0, 1)
    assert recorder.check().ok


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda r: r.end("a"), r"end\('a'\) without a begin"),
        (lambda r: r.cancel("a"), r"cancel\('a'\) without a begin"),
        (lambda r: [r.begin("a", 1), r.begin("a", 1)], "still open from .*test_recorder.py"),
        (lambda r: r.record(1, 2, 1), "before the start"),
        (lambda r: r.record(1, math.nan, 1), "start is NaN"),
        (lambda r: r.record(math.nan, 0, 1), "must be finite"),
        (lambda r: r.record(-1, 0, 1), "not negative"),
        (lambda r: r.record("1 gb", 0, 1), "bits or bytes"),
        (lambda r: r.record(1, None, 1), "start=None"),
        (lambda r: r.add("run.csv"), "use read_trace"),
        (lambda r: r.use_clock(5), "simpy environment or a function"),
        (lambda r: [r.begin("a", 1), r.use_clock(time.time)], "timed on another clock"),
    ],
)
def test_misuse_is_refused_at_once(recorder, misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(recorder)


def test_misuse_in_a_thread_cannot_get_lost(recorder):
    def careless():
        with pytest.raises(ValueError, match="negative"):
            recorder.record(-1, 0, 1)

    recorder.record(1, 0, 1)
    thread = threading.Thread(target=careless)
    thread.start()
    thread.join()
    assert not recorder.check().ok
    assert "a thread could not record" in str(recorder.check())


def test_a_transfer_without_with_is_not_lost_among_others(recorder):
    recorder.record(1, 0, 1)
    for _ in range(2):
        recorder.transfer("1 TB")
    (finding,) = recorder.check().findings
    assert finding.rule == "nothing-checked"
    assert "write `with bandwidth.transfer(nbytes):`" in finding.message
    assert "test_recorder.py:" in finding.location
