"""The vLLM servers of some stages: started when first called, checked, and stopped."""

import asyncio
import secrets
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp

from turnahead.config.machine import Endpoint, Machine
from turnahead.config.models import Model
from turnahead.errors import StageFailed
from turnahead.models.backend import ServedAdapters, verify_adapters_applied
from turnahead.models.catalog import ModelCatalog
from turnahead.models.http.client import HttpModel, LocalServer
from turnahead.models.http.transport import create_connector
from turnahead.models.stopwatch import Stopwatch
from turnahead.models.vllm import command
from turnahead.models.vllm.layouts import get_model_key, plan_layout
from turnahead.models.vllm.scheduler import Scheduler
from turnahead.system import processes
from turnahead.system.gpus import list_gpus
from turnahead.system.log import get_logger
from turnahead.system.terminal import LOG_EVERY, format_duration

logger = get_logger(__name__)


class VllmServers:
    def __init__(
        self, catalog: ModelCatalog, machine: Machine, roles: Sequence[str], adapters: ServedAdapters | None, logs: Path
    ) -> None:
        self._catalog, self._machine, self._adapters, self._logs = catalog, machine, adapters, logs
        self._keys = {model: get_model_key(model) for model in catalog.list_served_models(roles)}
        self.layout = plan_layout(catalog, machine, roles, list_gpus())
        self.scheduler = Scheduler(self.layout, machine.connections, self._load_colocation)
        self._running = [AsyncExitStack() for _ in self.layout.groups]
        self._clients: dict[tuple[int, Model], HttpModel] = {}
        self._api_key = secrets.token_urlsafe()
        self.loading = Stopwatch()

    def retain_roles(self, roles: Iterable[str]) -> None:
        """A stage may call these. A model that none holds is not loaded again, and its GPUs go to the others."""
        self.scheduler.users.update(self._keys[model] for model in self._catalog.list_served_models(roles))

    def release_roles(self, roles: Iterable[str]) -> None:
        self.scheduler.users.subtract(self._keys[model] for model in self._catalog.list_served_models(roles))

    @asynccontextmanager
    async def acquire_client(self, model: Model, affinity_key: int, rank: int = 0) -> AsyncIterator[HttpModel]:
        """Hold a client for one call. `Scheduler.acquire_slot` explains `affinity_key` and `rank`."""
        async with self.scheduler.acquire_slot(self._keys[model], affinity_key, rank) as group_index:
            yield self._clients[group_index, model]

    async def close(self) -> None:
        await self.scheduler.close()
        for running in self._running:
            await running.aclose()

    async def _load_colocation(self, group_index: int, colocation: int) -> None:
        with self.loading.measure_interval():
            await self._running[group_index].aclose()
            # One after the other: servers that start together misjudge the free memory (vllm#55827).
            for server_index, (model, key) in enumerate(self._keys.items(), group_index * len(self._keys)):
                if key in self.layout.colocations[colocation] and self.scheduler.users[key]:
                    roles = [role for role in self._catalog.list_chat_roles() if self._catalog.get_model(role) == model]
                    adapters = self._adapters.select_for_roles(roles) if self._adapters else None
                    client = await self._start_server(model, group_index, server_index, adapters)
                    self._clients[group_index, model] = client
                    if adapters:  # Now, while the server is idle.
                        await verify_adapters_applied(client, adapters)

    async def _start_server(
        self, model: Model, group_index: int, server_index: int, adapters: ServedAdapters | None
    ) -> HttpModel:
        machine, running, key = self._machine, self._running[group_index], self._keys[model]
        address: Path | int
        if machine.port:
            address, socket_path = processes.find_free_port(machine.port + server_index), None
        else:
            # The API key does not guard /invocations, and loopback is shared with the host's other users.
            address = socket_path = Path(running.enter_context(tempfile.TemporaryDirectory()), "vllm.sock")
        allocation, architecture = self.layout.allocate(key, group_index), self.layout.demands[key].architecture
        lora = command.Lora.from_adapters(adapters.by_arm.values()) if adapters else None
        directory = self._catalog.get_directory(model)
        arguments = command.build_arguments(directory, model, architecture, allocation, address, lora, machine)
        self._logs.mkdir(parents=True, exist_ok=True)
        chat_format = self._catalog.detect_format(model)
        if chat_format.dated_template and not chat_format.is_harmony:  # vLLM renders harmony without the template.
            template = self._logs / f"server-{server_index}.jinja"
            template.write_text(chat_format.dated_template, "utf-8")
            arguments += ["--chat-template", str(template)]
        log = self._logs / f"server-{server_index}.log"
        environment = command.build_environment(model, allocation.gpus, self._api_key)
        with log.open("w") as output:
            server = processes.run_process([*machine.vllm, *arguments], environment, output, subprocess.STDOUT)
            process = running.enter_context(server)

        def check_alive(phase: str) -> None:
            if process.poll() is not None:
                raise StageFailed(f"the server of {model.name} died {phase}: {processes.diagnose_log(log)}")

        logger.info(f"loading {model.name} on GPU {'+'.join(str(gpu.index) for gpu in allocation.gpus)}")
        url = "http://localhost" if socket_path else f"http://127.0.0.1:{address}"
        await self._wait_until_healthy(model, url, socket_path, log, partial(check_alive, "while loading"))
        is_clamped = architecture.clamp_context(model.context) < model.context
        local_server = LocalServer(self._api_key, socket_path, partial(check_alive, "while serving"), is_clamped)
        client = HttpModel(model.name, Endpoint(url=f"{url}/v1"), model, machine, chat_format, server=local_server)
        running.push_async_callback(client.close)
        return client

    async def _wait_until_healthy(
        self, model: Model, url: str, socket_path: Path | None, log: Path, check_alive: Callable[[], None]
    ) -> None:
        started_at = reported_at = time.monotonic()
        while not await is_healthy(url, socket_path):
            check_alive()
            now = time.monotonic()
            if now - started_at > self._machine.start_timeout:
                raise StageFailed(
                    f"the server of {model.name} is not up in time: raise machine.start_timeout; see {log}"
                )
            if now - reported_at > LOG_EVERY:
                reported_at = now
                logger.info(f"still loading {model.name}, after {format_duration(now - started_at)} (its log: {log})")
            await asyncio.sleep(0.1)


async def is_healthy(url: str, socket_path: Path | None) -> bool:
    try:
        async with (
            aiohttp.ClientSession(connector=create_connector(socket_path), timeout=aiohttp.ClientTimeout(2)) as session,
            session.request("GET", f"{url}/health") as response,
        ):
            return response.status == 200
    except aiohttp.ClientError, TimeoutError:
        return False
