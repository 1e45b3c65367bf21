"""A transport that keeps to a server's rate limit."""

import asyncio
import math
import time

from turnahead.models.http.rate_limiter import RateLimiter
from turnahead.models.http.response import HttpResponse
from turnahead.models.http.transport import TransientError, Transport
from turnahead.models.http.wire import Body

_INITIAL_CONNECTIONS = 8
_BUSY_TIMEOUT = 120
"""In units of `machine.backoff`: for this long after its last response, a busy server is throttling and not down."""
_MAX_RETRY_AFTER_SECONDS = 25 * 3600


class ConnectionWindow(asyncio.Semaphore):
    """The requests in flight. It starts small, since all of them fail when a limit or a rejected field is first met."""

    def __init__(self, max_size: int) -> None:
        self.max_size, self._size = max_size, min(max_size, _INITIAL_CONNECTIONS)
        super().__init__(self._size)

    def grow_window(self, count: int) -> None:
        for _ in range(min(count, self.max_size - self._size)):
            self._size += 1
            self.release()


class ThrottledError(TransientError):
    """The rate limiter has been told, so the request may be retried at once and without a limit on attempts."""


class RateLimitedTransport:
    def __init__(self, inner: Transport, time_unit: float, requests_per_minute: float | None) -> None:
        self._inner, self._time_unit = inner, time_unit
        self._limiter = RateLimiter(time_unit, requests_per_minute)
        self._last_response_at = -math.inf

    async def send(self, path: str, body: Body | None) -> HttpResponse:
        index = await self._limiter.acquire()
        answer = await self._inner.send(path, body)
        is_alive = time.monotonic() - self._last_response_at < _BUSY_TIMEOUT * self._time_unit
        if answer.is_rate_limit or (answer.is_busy and is_alive):
            self._limiter.handle_rate_limit(index, min(answer.retry_after, _MAX_RETRY_AFTER_SECONDS))
            raise ThrottledError(answer.cause, answer.status)
        # Any other response to the list of models shows a live server, also where it has no such list.
        if answer.status == 200 or (body is None and not answer.is_busy):
            self._limiter.handle_success(index)
            self._last_response_at = time.monotonic()
        return answer
