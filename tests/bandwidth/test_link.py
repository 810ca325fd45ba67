import random

import pytest
import simpy

from pytest_hpcinvariants.bandwidth import Ceiling, SharedLink, Transfers


def finish_times(workload, *arguments, clock=0.0, **options):
    env = simpy.Environment(clock)
    link = SharedLink(env, *arguments, **options)

    def client(at, nbytes):
        yield env.timeout(at)
        yield link.transfer(nbytes)
        return env.now

    clients = [env.process(client(*transfer)) for transfer in workload]
    env.run()
    ends = [client.value for client in clients]
    assert env.now == pytest.approx(max(ends), rel=1e-15)
    return ends


@pytest.mark.parametrize(
    ("workload", "options", "expected"),
    [
        ([(0, 100)], {"latency": 2}, [3]),
        ([(0, 0)], {"latency": 2}, [2]),
        ([(0, 100)] * 4, {"latency": 2}, [6] * 4),
        ([(0, 100), (0, 200), (0, 300)], {}, [3, 5, 6]),
        ([(0, 200), (1, 25)], {}, [2.25, 1.5]),
        ([(0, 100), (0.5, 100), (10, 100)], {}, [1.5, 2, 11]),
        ([(0, 100), (0, 50), (0, 10)], {"latency": 1, "concurrency": 1}, [2, 3.5, 4.6]),
        ([(0, 100)] * 5, {"latency": 1, "concurrency": 2}, [3, 3, 6, 6, 8]),
    ],
)
def test_finish_times_match_the_closed_form(workload, options, expected):
    assert finish_times(workload, 100, **options) == pytest.approx(expected, rel=1e-14)


def test_a_batch_of_any_sizes_matches_the_closed_form():
    sizes = sorted(random.Random(0).sample(range(1, 10**9), 500))
    expected = [0.02 + (sum(sizes[:i]) + (500 - i) * size) / 1e9 for i, size in enumerate(sizes)]
    ends = finish_times([(0, size) for size in sizes], "1 GB/s", "20 ms")
    assert ends == pytest.approx(expected, rel=1e-12)


def test_there_is_no_minimum_time_step():
    assert finish_times([(0, 1)], "1 PB/s") == [1e-15]


def test_transfers_too_short_to_move_the_clock_still_add_up():
    ends = finish_times([(0, 1000)] * 5000, "100 GB/s", concurrency=1, clock=1.7e9)
    assert ends[-1] - 1.7e9 == pytest.approx(50e-6, abs=5e-7)


@pytest.mark.parametrize("clock", [0.0, 1.7e9])
def test_random_loads_end_and_keep_the_ceiling(clock):
    generator = random.Random(1)
    for _ in range(40):
        latency, slots = generator.choice([0, 1e-3]), generator.choice([None, 1, 7])
        workload = [
            (generator.random() / 100, int(10 ** generator.uniform(0, 9))) for _ in range(50)
        ]
        ends = finish_times(workload, "100 GiB/s", latency, slots, clock=clock)
        transfers = Transfers([clock + at for at, _ in workload], ends, [n for _, n in workload])
        assert Ceiling("100 GiB/s", latency).check(transfers).findings == []


@pytest.mark.parametrize("options", [{"concurrency": 0}, {"concurrency": 1.5}, {"latency": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SharedLink(simpy.Environment(), 100, **options)
