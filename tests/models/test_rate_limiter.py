"""The rate limiter, on a clock that skips every wait."""

import asyncio
import random
import time
from collections import deque

import pytest

from benchmarks.simulation import clock
from turnahead.models.http.rate_limiter import RateLimiter


def create_bucket(rate, burst):
    token_count, filled_at = burst, clock.get_time()

    def accept_request():
        nonlocal token_count, filled_at
        token_count, filled_at = min(burst, token_count + (clock.get_time() - filled_at) * rate), clock.get_time()
        is_accepted = token_count >= 1
        if is_accepted:
            token_count -= 1
        return is_accepted

    return accept_request


def create_fixed_window(rate, minutes=1):
    started_at, counts = clock.get_time(), {}

    def accept_request():
        window = (clock.get_time() - started_at) // (60 * minutes)
        counts[window] = counts.get(window, 0) + 1
        return counts[window] <= 60 * minutes * rate

    return accept_request


def create_sliding_window(rate):
    times = deque()

    def accept_request():
        while times and times[0] < clock.get_time() - 60:
            times.popleft()
        is_accepted = len(times) < 60 * rate
        if is_accepted:
            times.append(clock.get_time())
        return is_accepted

    return accept_request


@pytest.fixture
def simulate(monkeypatch):
    """The function returns the calls a second, and the share of the requests that were throttled."""
    monkeypatch.setattr(time, "monotonic", clock.get_time)

    async def send_calls(accept_request, latency=1, retry_after=0, delay=0, call_count=1200, stated_limit=None):
        limiter, connections, rng = RateLimiter(1.0, stated_limit), asyncio.Semaphore(128), random.Random(0)
        throttled, started_at = [], clock.get_time()

        async def send_call():
            async with connections:
                while True:
                    index = await limiter.acquire()
                    await asyncio.sleep(rng.uniform(0.018, 0.022))
                    if accept_request():
                        break
                    await asyncio.sleep(delay * rng.uniform(0.5, 1.5))
                    throttled.append(index)
                    limiter.handle_rate_limit(index, retry_after)
                await asyncio.sleep(latency * rng.uniform(0.5, 1.5))
                limiter.handle_success(index)

        await asyncio.wait_for(asyncio.gather(*(send_call() for _ in range(call_count))), 24 * 3600)
        return call_count / (clock.get_time() - started_at), len(throttled) / (call_count + len(throttled))

    with asyncio.Runner(loop_factory=clock.create_skipping_loop) as runner:
        yield lambda accept_request, **options: runner.run(send_calls(accept_request, **options))


@pytest.mark.parametrize(
    ("rate", "burst", "latency", "retry_after"),
    [(2, 20, 1, 1), (2, 1, 1, 0), (2, 2, 15, 0), (0.2, 5, 3, 0), (20, 5, 1, 0)],
)
def test_token_bucket_is_used_to_80_percent(simulate, rate, burst, latency, retry_after):
    options = {"latency": latency, "retry_after": retry_after, "call_count": round(600 * rate)}
    assert simulate(create_bucket(rate, burst), **options)[0] >= 0.8 * rate


@pytest.mark.parametrize("create_window", [create_fixed_window, create_sliding_window])
@pytest.mark.parametrize(("retry_after", "delay"), [(0, 0), (1, 0), (60, 3), (0, 8)])
def test_quota_per_minute_is_used_to_80_percent(simulate, create_window, retry_after, delay):
    assert simulate(create_window(2), retry_after=retry_after, delay=delay, call_count=3000)[0] >= 0.8 * 2


def test_stated_limit_is_kept_with_no_throttled_request(simulate):
    rate, throttled_share = simulate(create_bucket(2, 2), stated_limit=120)
    assert (1.9 < rate <= 2, throttled_share) == (True, 0)


@pytest.mark.parametrize("factor", [0.5, 3])
def test_changed_limit_is_followed(simulate, factor):
    changed_at, before, after = clock.get_time() + 300, create_bucket(2, 20), create_bucket(2 * factor, 20)
    rate, _ = simulate(lambda: before() if clock.get_time() < changed_at else after(), call_count=4200)
    assert 4200 / rate < (300 + 3600 / (2 * factor)) / 0.8


@pytest.mark.parametrize("retry_after", [2, 10])
def test_nothing_is_sent_during_retry_after(simulate, retry_after):
    accept_request, throttled_times, sent_times = create_bucket(2, 5), [], []

    def record_request():
        sent_times.append(clock.get_time())
        if not (is_accepted := accept_request()):
            throttled_times.append(clock.get_time())
        return is_accepted

    simulate(record_request, retry_after=retry_after, call_count=100)
    # A request that was already on its way may still arrive.
    late_times = [sent for sent in sent_times if any(at + 1 < sent < at + retry_after - 0.5 for at in throttled_times)]
    assert (bool(throttled_times), late_times) == (True, [])


def test_hourly_quota_is_waited_out(simulate):
    rate, _ = simulate(create_fixed_window(0.5, minutes=60), call_count=3000)
    assert 3000 / rate < 1.5 * 3600


@pytest.mark.parametrize("share", [0.05, 0.33])
def test_throttling_by_chance_does_not_stall_the_calls(simulate, share):
    rng = random.Random(0)
    assert simulate(lambda: rng.random() > share)[0] > 0.3
