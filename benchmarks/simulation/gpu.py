"""A GPU's time. Its servers get equal slices of it, and each decodes a batch a token a step, as vLLM does."""

import asyncio
import heapq
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from benchmarks.simulation.clock import get_time

_OVERHEAD_GIB = 2
"""Of a server's memory, what is neither weights nor cache."""
_ORDER = count()


@dataclass
class Request:
    prefixes: list[tuple[int, int]]
    """For each message, a hash of the conversation up to it, and its tokens."""
    prompt: int
    reply: int
    done: asyncio.Future

    @property
    def cache(self) -> int:
        """The tokens that it holds, on average over its life."""
        return self.prompt + self.reply // 2


@dataclass
class SimulatedEngine:
    """One server. `rates` has the fields of the kit's `Rates`."""

    rates: dict[str, float]
    gib: float
    slots: int
    waiting: deque[Request] = field(default_factory=deque)
    running: list[tuple[float, int, Request]] = field(default_factory=list)
    """A heap, by the step at which each ends."""
    steps: float = 0
    prefill_left: float = 0
    held: int = 0
    written: int = 0
    last_used: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.capacity = (self.gib - self.rates["weights_gib"] - _OVERHEAD_GIB) * 2**20 / self.rates["cache_kib"]

    @property
    def step_seconds(self) -> float:
        return self.rates["step_seconds"] + self.rates["token_seconds"] * len(self.running)

    @property
    def seconds_to_next_end(self) -> float:
        return self.prefill_left + (self.running[0][0] - self.steps) * self.step_seconds

    def advance_time(self, seconds: float) -> None:
        prefill = min(seconds, self.prefill_left)
        self.prefill_left -= prefill
        self.steps += (seconds - prefill) / self.step_seconds
        while self.running and self.running[0][0] <= self.steps + 1e-6:
            *_, request = heapq.heappop(self.running)
            self.held -= request.cache
            self.last_used |= {prefix: self.written for prefix, _ in request.prefixes}
            if not request.done.cancelled():
                request.done.set_result(None)

    def admit_requests(self) -> None:
        while self.waiting and len(self.running) < self.slots:
            if self.running and self.held + self.waiting[0].cache > self.capacity:
                return
            request = self.waiting.popleft()
            new = request.prompt - self._count_cached_tokens(request)
            self.held += request.cache
            self.written += new + request.reply
            self.last_used |= {prefix: self.written for prefix, _ in request.prefixes}
            self.prefill_left += new / self.rates["prefill"]
            heapq.heappush(self.running, (self.steps + request.reply, next(_ORDER), request))

    def _count_cached_tokens(self, request: Request) -> int:
        """A prefix is gone once the cache's free part has been written over since its last use."""
        oldest = self.written - (self.capacity - self.held)
        hits = (
            tokens
            for prefix, tokens in request.prefixes
            if prefix in self.last_used and self.last_used[prefix] >= oldest
        )
        return max(hits, default=0)


class SimulatedGpu:
    def __init__(self) -> None:
        self.engines: list[SimulatedEngine] = []
        self.busy_seconds = 0.0
        """With at least one request running."""
        self.swaps = 0
        self._since = get_time()
        self._timer: asyncio.TimerHandle | None = None

    def submit_request(self, engine: SimulatedEngine, request: Request) -> None:
        engine.waiting.append(request)
        if len(engine.waiting) == 1:
            self._update_state()

    def _update_state(self) -> None:
        time, active = get_time(), [engine for engine in self.engines if engine.running]
        for engine in active:
            engine.advance_time((time - self._since) / len(active))
        self.busy_seconds += (time - self._since) if active else 0
        self._since = time
        for engine in self.engines:
            engine.admit_requests()
        if self._timer:
            self._timer.cancel()
        if ends := [engine.seconds_to_next_end for engine in self.engines if engine.running]:
            self._timer = asyncio.get_running_loop().call_later(min(ends) * len(ends), self._update_state)
