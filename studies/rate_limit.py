"""How much of a rate limit the kit uses, and how many of its requests are throttled, under default settings."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from studies.common import report_study
from testbed.doubles import serve_in_thread
from testbed.loopback import Server
from turnahead.chat import Sampling, user
from turnahead.config.machine import Endpoint, Machine
from turnahead.config.models import Model
from turnahead.models.http.client import HttpModel

REQUESTS_PER_MINUTE, CALL_COUNT = 120, 600


class RateLimitedServer(Server):
    """A bucket of `burst` requests. With a burst of a whole minute's, it is refilled once a minute."""

    def __init__(self, burst: int, sends_retry_after: bool) -> None:
        super().__init__("m", latency=0.5)
        self.burst, self.sends_retry_after = burst, sends_retry_after
        self.token_count, self.refilled_at, self.throttled_count = float(burst), time.monotonic(), 0

    async def _handle_models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": []})

    async def handle_completion(self, request: web.Request) -> web.StreamResponse:
        delay = self._get_delay(time.monotonic())
        if delay <= 0:
            self.token_count -= 1
            return await super().handle_completion(request)
        self.throttled_count += 1
        return web.Response(
            status=429, headers={"Retry-After": str(math.ceil(delay))} if self.sends_retry_after else {}
        )

    def _get_delay(self, now: float) -> float:
        if self.burst == REQUESTS_PER_MINUTE:
            if now - self.refilled_at >= 60:
                self.token_count, self.refilled_at = REQUESTS_PER_MINUTE, now
            return 0 if self.token_count >= 1 else self.refilled_at + 60 - now
        self.token_count, self.refilled_at = (
            min(self.burst, self.token_count + (now - self.refilled_at) * REQUESTS_PER_MINUTE / 60),
            now,
        )
        return (1 - self.token_count) * 60 / REQUESTS_PER_MINUTE


async def send_calls(url: str) -> None:
    client = HttpModel("judge", Endpoint(url=url), Model(name="m"), Machine())
    await asyncio.gather(*(client.chat(None, [user("Hello")], Sampling(5), seed) for seed in range(CALL_COUNT)))
    await client.close()


def measure_utilization(server: RateLimitedServer) -> dict[str, float]:
    with serve_in_thread(server) as url:
        started = time.monotonic()
        asyncio.run(send_calls(url))
        minutes = (time.monotonic() - started) / 60
    return {
        "of the limit": CALL_COUNT / minutes / REQUESTS_PER_MINUTE,
        "throttled": server.throttled_count / (server.throttled_count + CALL_COUNT),
    }


if __name__ == "__main__":
    servers = {
        f"burst of {burst}, {'with' if sends_retry_after else 'without'} Retry-After": RateLimitedServer(
            burst, sends_retry_after
        )
        for burst in (2, 20, REQUESTS_PER_MINUTE)
        for sends_retry_after in (True, False)
    }
    with ThreadPoolExecutor(len(servers)) as pool:
        utilization = dict(zip(servers, pool.map(measure_utilization, servers.values()), strict=True))
    report_study("rate_limit", utilization, all(each["of the limit"] >= 0.8 for each in utilization.values()))
