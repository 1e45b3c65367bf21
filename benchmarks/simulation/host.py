"""What the kit meets in place of processes and sockets: `vllm serve`, its HTTP answers, and the similarity model."""

import asyncio
import os
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import orjson

from benchmarks.simulation import answers
from benchmarks.simulation.clock import get_time
from benchmarks.simulation.gpu import Request, SimulatedEngine, SimulatedGpu

_ENCODER_SECONDS = {"cpu": 0.6, "gpu": 0.015}
"""One pass of RoBERTa-large in float32 is 0.33 TFLOP: on 8 cores at 0.55 TFLOP a second, or a third of an H100's 67."""
_ENCODER_LOADS = 10
_DEFAULT_SHARE = 0.95
"""Of a GPU, for a server that is given none and takes what is free."""


@dataclass
class SimulatedServer:
    name: str
    gpu: SimulatedGpu
    engine: SimulatedEngine
    ready_at: float
    adapters: set[str] = field(default_factory=set)


class SimulatedHost:
    def __init__(self, gpu_count: int, gib: float, rates: dict[str, dict[str, float]], typical: dict[str, int]) -> None:
        self.gpus = {f"GPU-{number:04}": SimulatedGpu() for number in range(gpu_count)}
        self._gib, self._rates, self._usual = gib, rates, typical
        self._servers: dict[str, SimulatedServer] = {}
        self.calls = self.starts = self.similarity_passes = 0
        self.min_seconds = 0.0
        """What the calls would take on one GPU that loads nothing, forgets no prefix, and has no limit on a batch."""
        self._seen: set[int] = set()

    @contextmanager
    def start_server(self, command: list[str], environment: dict[str, str], *_: object) -> Iterator[Any]:
        def get_option(name: str) -> str:
            return command[command.index(name) + 1]

        name, gpu = get_option("--served-model-name"), self.gpus[environment["CUDA_VISIBLE_DEVICES"]]
        share = (
            float(get_option("--gpu-memory-utilization")) if "--gpu-memory-utilization" in command else _DEFAULT_SHARE
        )
        gib = share * self._gib
        engine = SimulatedEngine(self._rates[name], gib, int(get_option("--max-num-seqs")))
        assert engine.capacity >= int(get_option("--max-model-len")), "vLLM would refuse to start"
        assert gib + sum(other.gib for other in gpu.engines) <= self._gib, "CUDA out of memory"
        gpu.swaps += not gpu.engines
        gpu.engines.append(engine)
        self.starts += 1
        address = get_option("--uds" if "--uds" in command else "--port")
        self._servers[address] = SimulatedServer(name, gpu, engine, get_time() + engine.rates["load_seconds"])
        try:
            yield SimpleNamespace(poll=lambda: None, pid=os.getpid())
        finally:
            gpu.engines = [other for other in gpu.engines if other is not engine]

    @asynccontextmanager
    async def request(
        self, method: str, url: str, data: bytes | None = None, socket_path: str | None = None, **_: object
    ) -> AsyncIterator[Any]:
        address = urlsplit(url)
        server = self._servers[socket_path or str(address.port)]
        content = orjson.dumps(await self._handle_request(server, address.path, data and orjson.loads(data)))

        async def read_body() -> bytes:
            return content

        yield SimpleNamespace(status=200 if get_time() >= server.ready_at else 503, headers={}, read=read_body)

    async def _handle_request(self, server: SimulatedServer, path: str, body: Any) -> Any:
        if path.endswith("/load_lora_adapter"):
            server.adapters.add(body["lora_name"])
        if not path.endswith("/chat/completions"):
            return {"data": [{"id": name, "owned_by": "vllm"} for name in (server.name, *server.adapters)]}
        prefixes, prefix, prompt = [], hash(body["model"]), 0
        for message in body["messages"]:
            prefix, prompt = hash((prefix, message["content"])), prompt + answers.count_tokens(message["content"])
            prefixes.append((prefix, prompt))
        result = answers.create_answer(body, self._usual)
        request = Request(prefixes, prompt, result.tokens, asyncio.get_running_loop().create_future())
        server.gpu.submit_request(server.engine, request)
        await request.done
        self.calls += 1
        self._count_min_seconds(server.engine.rates, request)
        choice = {"message": {"role": "assistant", "content": result.text}, "finish_reason": result.finish}
        if body.get("logprobs"):
            choice["logprobs"] = {"content": [{"top_logprobs": [{"logprob": -1 - (body["model"] != server.name)}]}]}
        usage = {"prompt_tokens": prompt, "completion_tokens": result.tokens}
        return {"model": body["model"], "usage": usage, "choices": [choice]}

    def _count_min_seconds(self, rates: dict[str, float], request: Request) -> None:
        known = max((tokens for prefix, tokens in request.prefixes if prefix in self._seen), default=0)
        self._seen.update(prefix for prefix, _ in request.prefixes)
        self.min_seconds += (request.prompt - known) / rates["prefill"] + request.reply * rates["token_seconds"]

    def create_encoder(self, directory: object, threads: object = None, gpu: object = None) -> Any:
        """Return a mock encoder that runs one pass at a time, and caches the last text."""
        seen: dict[str, None] = {}
        one_at_a_time, ready_at = asyncio.Lock(), get_time() + _ENCODER_LOADS

        async def compute_similarity(goal: str, reply: str) -> float:
            async with one_at_a_time:
                for text in (goal, reply):
                    if text not in seen:
                        seen[text] = None
                        self.similarity_passes += 1
                        await asyncio.sleep(max(0, ready_at - get_time()) + _ENCODER_SECONDS["gpu" if gpu else "cpu"])
            return zlib.crc32(reply.encode()) / 2**32

        return SimpleNamespace(similarity=compute_similarity, close=seen.clear)
