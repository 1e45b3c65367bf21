"""Space requests by additive increase and multiplicative decrease (AIMD), as TCP's congestion control does.

Times are in units of `machine.backoff`, which is one second by default, and rates are requests per such unit.
"""

import asyncio
import math
import time

_INITIAL_RATE = 1.0
_SLOW_START_FACTOR = 1.05
"""For each success, from the first throttled request until the limit is found."""
_ADDITIVE_INCREASE = 0.02
"""For each unit of time in which requests succeed."""
_DECREASE_FACTOR = 0.9
_QUOTA_RETRY_AFTER = 5
"""A `Retry-After` of this length names the renewal of a quota, so the pause replaces the decrease."""
_MAX_BACKOFF = 8


class RateLimiter:
    """Without a stated limit, requests are not spaced until one is throttled."""

    def __init__(self, time_unit: float, requests_per_minute: float | None = None) -> None:
        self._time_unit = time_unit
        self._max_rate = requests_per_minute * time_unit / 60 if requests_per_minute else math.inf
        self._rate = self._max_rate
        self._is_slow_start = self._is_saturated = False
        self._last_sent_at = self._paused_until = -math.inf
        self._sent_count = 0
        self._recovery_index = -1
        """Of the first request after the latest congestion event. The earlier ones were sent at another rate."""
        self._backoff = 0.0
        self._lock = asyncio.Lock()

    async def acquire(self) -> int:
        """Wait until a request may be sent, and return its index."""
        async with self._lock:
            self._is_saturated = False
            while (delay := max(self._paused_until, self._last_sent_at + 1 / self._rate) - self._get_time()) > 0:
                self._is_saturated = True
                await asyncio.sleep(delay * self._time_unit)
            self._last_sent_at = self._get_time()
            self._sent_count += 1
            return self._sent_count - 1

    def handle_success(self, index: int) -> None:
        if index >= self._recovery_index and self._is_saturated:  # A rate that delays no request is not being tested.
            # One success stands for 1 / rate units of time. A very low rate grows as in the slow start.
            slow_start_rate = self._rate * _SLOW_START_FACTOR
            additive_rate = math.inf if self._is_slow_start else self._rate + _ADDITIVE_INCREASE / self._rate
            self._rate = min(self._max_rate, slow_start_rate, additive_rate)

    def handle_rate_limit(self, index: int, retry_after_seconds: float) -> None:
        now, retry_after = self._get_time(), retry_after_seconds / self._time_unit
        self._paused_until = max(self._paused_until, now + retry_after)
        if index < self._recovery_index or retry_after >= _QUOTA_RETRY_AFTER:
            return
        if index == self._recovery_index:
            # Nothing is accepted, as when a quota is spent. A lower rate would only slow the recovery.
            self._backoff = min(_MAX_BACKOFF, max(1, 2 * self._backoff))
            self._paused_until = max(self._paused_until, now + self._backoff)
        else:
            self._is_slow_start, self._backoff = self._rate == math.inf, 0
            self._rate = _INITIAL_RATE if self._is_slow_start else self._rate * _DECREASE_FACTOR
        self._recovery_index = self._sent_count

    def _get_time(self) -> float:
        return time.monotonic() / self._time_unit
