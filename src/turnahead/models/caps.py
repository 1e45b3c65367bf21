"""Keep the calls and the tokens that a role sends to its endpoint within the user's caps."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from turnahead.chat import Message, Sampling
from turnahead.config.machine import Endpoint
from turnahead.errors import StageFailed
from turnahead.store.usage_log import UsageLog

_BYTES_A_TOKEN = 2
"""Few texts have fewer, so room that is reserved by it is nearly always enough."""


class UsageCap:
    def __init__(self, role: str, endpoint: Endpoint, usage_log: UsageLog) -> None:
        self._role, self._endpoint, self._usage_log = role, endpoint, usage_log
        self._reserved: list[int] = []
        """The most tokens of each call in flight."""
        self._one_at_a_time, self._released = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def reserve_budget(self, messages: Sequence[Message], sampling: Sampling) -> AsyncIterator[None]:
        """The run stops only when no call is in flight, so none that was paid for is lost."""
        tokens = sampling.max_tokens + sum(len(each["content"].encode()) for each in messages) // _BYTES_A_TOKEN
        async with self._one_at_a_time:
            while reached := self._describe_exceeded_cap(tokens):
                if not self._reserved:
                    raise StageFailed(
                        f"the {self._role} has reached machine.endpoints.{self._role}.{reached}. "
                        "Raise it, and the run continues where it stopped"
                    )
                self._released.clear()
                await self._released.wait()
            self._reserved.append(tokens)
        try:
            yield
        finally:
            self._reserved.remove(tokens)
            self._released.set()

    def _describe_exceeded_cap(self, tokens: int) -> str | None:
        used, endpoint = self._usage_log.get_usage()[self._role], self._endpoint
        if endpoint.max_calls and used["calls"] + len(self._reserved) >= endpoint.max_calls:
            return f"max_calls ({endpoint.max_calls:,})"
        max_tokens_total = used["prompts"] + used["replies"] + sum(self._reserved) + tokens
        if endpoint.max_tokens and max_tokens_total > endpoint.max_tokens:
            return f"max_tokens ({endpoint.max_tokens:,})"
        return None
