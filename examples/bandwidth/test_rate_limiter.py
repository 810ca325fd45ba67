"""aiolimiter, a third-party token bucket, under a ceiling on the wall clock."""

import asyncio

import pytest

aiolimiter = pytest.importorskip("aiolimiter")

CHUNK = 10_000


@pytest.mark.bandwidth(limit="1 MB/s", burst="50 kB")
@pytest.mark.parametrize(
    ("max_rate", "time_period"),
    [
        # Both mean 1 MB/s, but max_rate is also the size of the bucket, which starts full.
        pytest.param(60_000_000, 60, marks=pytest.mark.xfail(strict=True, reason="a 60 MB burst")),
        (50_000, 0.05),
    ],
)
def test_uploads(bandwidth, max_rate, time_period):
    limiter = aiolimiter.AsyncLimiter(max_rate, time_period)
    bandwidth.observe(limiter, "acquire", nbytes=lambda amount: amount)

    async def main():
        await asyncio.gather(*(limiter.acquire(CHUNK) for _ in range(30)))

    asyncio.run(main())
