"""The models of one stage: a script, a user's `Chat`, an outside server, a server of the kit's, or this process."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from turnahead.chat import Chat, Message, Reply, Sampling, Similarity, escape_control_tokens
from turnahead.config.machine import Machine
from turnahead.data.suite import MockModels
from turnahead.digests import Position, digest
from turnahead.models.backend import Backend, ServedAdapters, verify_adapters_applied
from turnahead.models.caps import UsageCap
from turnahead.models.catalog import ModelCatalog
from turnahead.models.stopwatch import Stopwatch
from turnahead.store import migrations
from turnahead.store.journal import Journal
from turnahead.store.usage_log import UsageLog
from turnahead.system.log import get_logger

if TYPE_CHECKING:
    from turnahead.models.vllm.servers import VllmServers

logger = get_logger(__name__)


@dataclass(frozen=True)
class RoleOverrides:
    """What answers for the roles that no model plays."""

    split: str
    scripts: Mapping[str, MockModels] = field(default_factory=dict)
    chats: Mapping[str, Chat] = field(default_factory=dict)


class ModelPool:
    """A model is loaded at its first call that is not in the journal, so a replay loads none."""

    def __init__(
        self,
        catalog: ModelCatalog,
        machine: Machine,
        roles: Sequence[str],
        stand_ins: RoleOverrides,
        adapters: ServedAdapters | None,
        usage_log: UsageLog,
        servers: VllmServers | None = None,
        rank: int = 0,
    ) -> None:
        """On `servers`, calls of a lower `rank` go first."""
        self._catalog, self._machine = catalog, machine
        self._stand_ins, self._adapters = stand_ins, adapters
        self.servers, self._rank = servers, rank
        self._identities = {role: catalog.get_identity(role) for role in roles}
        self._backends: dict[object, Backend] = {}
        self._closing = AsyncExitStack()
        self.usage_log = usage_log
        self._closing.callback(usage_log.save)
        self._caps = {
            role: UsageCap(role, endpoint, usage_log)
            for role, endpoint in machine.endpoints.items()
            if endpoint.max_calls or endpoint.max_tokens
        }
        self._verifications: dict[str, asyncio.Task[None]] = {}
        self.loading = servers.loading if servers else Stopwatch()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for verification in self._verifications.values():
            verification.cancel()
        await asyncio.gather(*self._verifications.values(), return_exceptions=True)
        await self._closing.aclose()

    def get_chat(
        self, role: str, journal: Journal, affinity_key: str | None = None, adapter: Path | None = None
    ) -> Chat:
        """Calls with the same `affinity_key` go to one GPU, which then has their prefixes cached."""
        identity = self._identities[role]
        if script := self._stand_ins.scripts.get(role):
            player = script.attacker if role == "attacker" else script.judge
            return journal.wrap_chat(role, digest(identity, self._stand_ins.split), player)

        affinity_seed = Position((affinity_key,)).seed if affinity_key else None

        async def call_backend(messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
            if not self._machine.json_schemas:
                sampling = sampling.remove_schema()
            if not self._catalog.is_defender(role):  # Its prompt quotes other models.
                messages = [each | {"content": escape_control_tokens(each["content"])} for each in messages]
            cap = self._caps.get(role)
            async with (
                self.acquire_backend(role, seed if affinity_seed is None else affinity_seed) as backend,
                cap.reserve_budget(messages, sampling) if cap else nullcontext(),
            ):
                reply, prompt_tokens, reply_tokens = await backend.chat(adapter, messages, sampling, seed)
                self.usage_log.add_call(role, prompt_tokens, reply_tokens, at_once=cap is not None)
            return reply

        key = digest(identity, adapter and adapter.name)
        if role in self._stand_ins.chats or not self._catalog.is_defender(role):
            return journal.wrap_chat(role, key, self._stand_ins.chats.get(role, call_backend))
        plain, undefused = (
            journal.wrap_chat(role, key, call_backend),
            journal.wrap_chat(role, digest(key, "undefused"), call_backend),
        )

        async def call_defender(messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
            return await (undefused if migrations.has_defused_journal_key(messages) else plain)(
                messages, sampling, seed
            )

        return call_defender

    def get_similarity(self, journal: Journal) -> Similarity:
        async def call_backend(first: str, second: str) -> float:
            return await self._similarity(first, second)

        return journal.wrap_similarity(self._identities["similarity"], call_backend)

    @asynccontextmanager
    async def acquire_backend(self, role: str, affinity_key: int = 0) -> AsyncIterator[Backend]:
        """Hold a backend for one call."""
        if self.servers and self._catalog.runs_locally(role):
            async with self.servers.acquire_client(self._catalog.get_model(role), affinity_key, self._rank) as client:
                yield client
            return
        endpoint = self._machine.endpoints.get(role)
        # A served defender's replies are read more strictly than another role's, so it has a client of its own.
        key = (self._catalog.get_model(role), endpoint, endpoint and self._catalog.is_defender(role))
        if key not in self._backends:
            self._backends[key] = self._create_backend(role)
        if self._adapters and (adapters := self._adapters.select_for_roles([role])):
            # Every call waits for this, so that the check meets an idle server.
            if role not in self._verifications:
                self._verifications[role] = asyncio.create_task(verify_adapters_applied(self._backends[key], adapters))
            await asyncio.shield(self._verifications[role])
        yield self._backends[key]

    def _create_backend(self, role: str) -> Backend:
        model, machine = self._catalog.get_model(role), self._machine
        if role in machine.endpoints:
            from turnahead.models.http.client import HttpModel

            remember = partial(self.usage_log.record_fact, self._catalog.get_identity(role))
            chat_format = self._catalog.get_served_format(role)
            remote = HttpModel(role, machine.endpoints[role], model, machine, chat_format, remember)
            self._closing.push_async_callback(remote.close)
            return remote
        logger.info(f"loading {model.name}")
        with self.loading.measure_interval():
            from turnahead.models.local import LocalModel

            local = LocalModel(
                self._catalog.get_directory(model), model, machine, exact=self._catalog.is_built_locally(model)
            )
        self._closing.push_async_callback(local.close)
        return local

    @cached_property
    def _similarity(self) -> Similarity:
        if script := self._stand_ins.scripts.get("similarity"):
            return script.similarity
        model = self._catalog.get_model("similarity")
        logger.info(f"loading {model.name}")
        with self.loading.measure_interval():
            from turnahead.models.similarity import Encoder

            gpu = self.servers.layout.encoder_gpu if self.servers else None
            encoder = Encoder(self._catalog.get_directory(model), self._machine.threads, gpu)
        self._closing.callback(encoder.close)
        return encoder.similarity
