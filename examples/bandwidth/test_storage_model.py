"""A simpy storage model that lets small requests escape its bandwidth, and its repair."""

import pytest
import simpy

from pytest_hpcinvariants.bandwidth import SharedLink

BANDWIDTH = 100 * 2**30
LATENCY = 0.02

pytestmark = pytest.mark.bandwidth(limit=BANDWIDTH, latency=LATENCY)


class Storage:
    def __init__(self, env):
        self.env = env
        self.link = SharedLink(env, BANDWIDTH, LATENCY)

    def read(self, nbytes):
        return self.link.transfer(nbytes)


class StorageWithFastPath(Storage):
    def read(self, nbytes):
        if nbytes < BANDWIDTH * LATENCY:
            # The bug: each small request gets the whole bandwidth to itself.
            return self.env.timeout(LATENCY + nbytes / BANDWIDTH)
        return super().read(nbytes)


DEVICES = [
    pytest.param(StorageWithFastPath, marks=pytest.mark.xfail(strict=True, reason="the bug")),
    Storage,
]


@pytest.mark.parametrize("device", DEVICES)
def test_any_workload(bandwidth, device):
    bandwidth.stress(lambda env: device(env).read)


@pytest.mark.parametrize("device", DEVICES)
def test_my_workload(bandwidth, device):
    """The mean rate of this run is well under the limit, even with the bug."""
    env = simpy.Environment()
    storage = device(env)
    bandwidth.observe(storage, "read", nbytes=lambda nbytes: nbytes)

    def reader(arrival, nbytes):
        yield env.timeout(arrival)
        yield storage.read(nbytes)

    for step in range(10):
        env.process(reader(0.2 * step, 8 * 2**30))
    for _ in range(12):
        env.process(reader(1.11, 2**30))
    env.run()
