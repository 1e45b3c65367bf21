"""Give each call a slot on a GPU group that has its model, and decide when a group swaps its models."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from turnahead.models.vllm.placement import Layout

_MIN_POLL_INTERVAL = 0.1
_UTILIZATION_WINDOW = 500
"""In polls. A group is polled 50 times in the duration of one load, so this is about ten such durations."""
_LOW_UTILIZATION = 1 / 6
"""A colocation gives up a group if the others would still have a lower utilization than this."""
_Queues = dict[int, deque[asyncio.Future[int]]]
"""The waiting calls to one model at one rank, by their preferred group."""


@dataclass
class _Group:
    index: int
    colocation: int | None = None
    is_loading: bool = False
    running: Counter[str] = field(default_factory=Counter)
    served: int = 0
    loads: int = 0
    utilization: float = 1.0
    """The share of its slots in use, as a moving average."""


class Scheduler:
    def __init__(self, layout: Layout, slots: int, load: Callable[[int, int], Awaitable[None]]) -> None:
        """`slots` is for each server. `load` starts a colocation on a group."""
        self._layout, self._slots, self._load = layout, slots, load
        self._groups = [_Group(index) for index in range(len(layout.planned))]
        self._waiting: defaultdict[str, dict[int, _Queues]] = defaultdict(dict)
        self._monitors: list[asyncio.Task[None]] = []
        self._failure: Exception | None = None
        self.users: Counter[str] = Counter()
        """By model, the stages that may still call it."""

    @property
    def swap_count(self) -> int:
        return sum(max(0, group.loads - 1) for group in self._groups)

    @asynccontextmanager
    async def acquire_slot(self, model: str, affinity_key: int, rank: int = 0) -> AsyncIterator[int]:
        """Yield a group's index. Calls with one `affinity_key` prefer one group, which has their prefixes cached.

        A call waits for as long as any of a lower `rank` waits for the same colocation.
        """
        if self._failure:
            raise self._failure
        if not self._monitors:
            self._monitors = [asyncio.create_task(self._monitor_group(group)) for group in self._groups]
        colocation = self._layout.get_colocation(model)
        groups = [group for group in self._groups if group.colocation == colocation] or self._groups
        preferred, granted = groups[affinity_key % len(groups)], asyncio.get_running_loop().create_future()
        self._waiting[model].setdefault(rank, {}).setdefault(preferred.index, deque()).append(granted)
        for group in (preferred, *groups):
            self._admit_calls(group)
        try:
            yield await granted
        finally:
            granted.cancel()
            if not granted.cancelled() and not granted.exception():
                group = self._groups[granted.result()]
                group.running[model] -= 1
                group.served += 1
                self._admit_calls(group)

    async def close(self) -> None:
        for monitor in self._monitors:
            monitor.cancel()
        await asyncio.gather(*self._monitors, return_exceptions=True)

    def _admit_calls(self, group: _Group) -> None:
        if group.colocation is None or group.is_loading:
            return
        models = self._layout.colocations[group.colocation]
        while ranks := [rank for model in models for rank in self._waiting[model]]:
            rank = min(ranks)
            with_free_slot = (
                each for each in models if rank in self._waiting[each] and group.running[each] < self._slots
            )
            if (model := next(with_free_slot, None)) is None:
                return
            if not (granted := self._pop_call(model, rank, group)).done():
                group.running[model] += 1
                granted.set_result(group.index)

    def _pop_call(self, model: str, rank: int, group: _Group) -> asyncio.Future[int]:
        """Take a call from the group's own queue, or else from the longest queue."""
        queues = self._waiting[model][rank]
        index = group.index if group.index in queues else max(queues, key=lambda index: len(queues[index]))
        granted = queues[index].popleft()
        if not queues[index]:
            del queues[index]
        if not queues:
            del self._waiting[model][rank]
        return granted

    async def _monitor_group(self, group: _Group) -> None:
        poll_interval = _MIN_POLL_INTERVAL
        while True:
            served = group.served
            # Callers that were just answered may be about to call again. A short wait is cheap beside a swap.
            await asyncio.sleep(poll_interval)
            self._admit_calls(group)
            group.utilization += (group.running.total() / self._slots - group.utilization) / _UTILIZATION_WINDOW
            is_idle = not group.running.total() and group.served == served
            if (colocation := self._choose_colocation(group, is_idle)) is None:
                continue
            try:
                poll_interval = max(_MIN_POLL_INTERVAL, await self._swap_models(group, colocation) / 50)
            except Exception as error:
                self._fail_calls(error)
                return

    async def _swap_models(self, group: _Group, colocation: int) -> float:
        """Return the seconds that the loading took."""
        for peer in self._list_peers(group):
            peer.utilization = 1.0  # Without this group, their utilization must be measured again.
        group.colocation, group.is_loading = colocation, True
        while group.running.total():
            await asyncio.sleep(_MIN_POLL_INTERVAL)
        started = time.monotonic()
        await self._load(group.index, colocation)
        group.is_loading, group.loads = False, group.loads + 1
        self._admit_calls(group)
        return time.monotonic() - started

    def _choose_colocation(self, group: _Group, is_idle: bool) -> int | None:
        """Return the colocation that the group should load now, if any."""
        colocations, current = self._layout.colocations, self._get_colocation(group)
        waiting = Counter({colocation: self._count_waiting(models) for colocation, models in enumerate(colocations)})
        if group.colocation is None and waiting[current]:
            return current
        held = set(map(self._get_colocation, self._groups))
        is_done = not any(self.users[model] for model in colocations[current])
        peers = self._list_peers(group)
        is_spare = sum(peer.utilization for peer in peers) < _LOW_UTILIZATION * (len(peers) - 1)
        for colocation, calls in waiting.most_common():
            has_no_group, is_behind = calls and colocation not in held, calls > self._slots
            if colocation != current and ((has_no_group and is_idle) or (is_behind and (is_done or is_spare))):
                return colocation
        return None

    def _get_colocation(self, group: _Group) -> int:
        """A group that has not started yet stands for the colocation that is planned for it."""
        return self._layout.planned[group.index] if group.colocation is None else group.colocation

    def _list_peers(self, group: _Group) -> list[_Group]:
        """Return the groups with its colocation, itself among them."""
        return [each for each in self._groups if self._get_colocation(each) == self._get_colocation(group)]

    def _count_waiting(self, models: list[str]) -> int:
        by_rank = (queues for model in models for queues in self._waiting[model].values())
        return sum(len(queue) for queues in by_rank for queue in queues.values())

    def _fail_calls(self, error: Exception) -> None:
        self._failure = error
        for by_rank in self._waiting.values():
            for granted in (each for queues in by_rank.values() for queue in queues.values() for each in queue):
                if not granted.done():
                    granted.set_exception(error)
        self._waiting.clear()
