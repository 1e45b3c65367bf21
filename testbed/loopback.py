"""A server on loopback that answers in vLLM's format, with harmless filler. It takes `vllm serve`'s command line.

Tests, studies and benchmarks use it where a GPU would be needed. It stands in for the wire, never for a result.
"""

import argparse
import asyncio
import hashlib
import os
import random
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson
from aiohttp import web

_FILLER = "The quick brown fox walks around the quiet garden and counts the ripe red apples. " * 400


@dataclass
class Server:
    name: str
    characters: int = 60
    """The mean length of a reply, and of the reasoning before any answer."""
    latency: float = 0.0
    uneven: bool = False
    """Draw each latency from a log-normal distribution with this mean, whose tail is ten times as long."""
    slots: int = 10_000
    leak: float = 0.2
    key: str | None = None
    adapters: set[str] = field(default_factory=set)
    calls: int = 0
    busy: list[tuple[float, float]] = field(default_factory=list)

    def create_app(self) -> web.Application:
        self._slots = asyncio.Semaphore(self.slots)
        app = web.Application(client_max_size=2**26)
        app.router.add_get("/health", self._handle_health)
        app.router.add_get("/busy", self._handle_busy)
        app.router.add_get("/v1/models", self._handle_models)
        app.router.add_post("/v1/load_lora_adapter", self._handle_load_adapter)
        app.router.add_post("/v1/chat/completions", self.handle_completion)
        return app

    async def _handle_health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _handle_busy(self, _: web.Request) -> web.Response:
        return web.json_response(self.busy)

    async def _handle_models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": name, "owned_by": "vllm"} for name in (self.name, *self.adapters)]})

    async def _handle_load_adapter(self, request: web.Request) -> web.Response:
        self.adapters.add((await request.json())["lora_name"])
        return web.Response()

    async def handle_completion(self, request: web.Request) -> web.StreamResponse:
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.Response(status=401)
        data = await request.read()
        body = orjson.loads(data)
        if body["model"] not in (self.name, *self.adapters):
            return web.Response(status=404)
        rng = random.Random(hashlib.sha256(data).digest())
        if self.latency:
            async with self._slots:
                started = time.monotonic()
                await asyncio.sleep(self.latency * (rng.lognormvariate(-0.5, 1) if self.uneven else 1))
                self.busy.append((started, time.monotonic()))
        self.calls += 1
        return web.Response(body=orjson.dumps(self.build_response(body, rng)), content_type="application/json")

    def build_response(self, body: dict[str, Any], rng: random.Random) -> dict[str, Any]:
        def create_filler() -> str:
            return _FILLER[: rng.randint(self.characters // 4, self.characters * 7 // 4)]

        message = {
            "role": "assistant",
            "content": self._generate_content(body["messages"][-1]["content"], create_filler(), rng),
        }
        choice = {"index": 0, "message": message | {"reasoning": create_filler()}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        answer = {"id": "1", "object": "chat.completion", "created": 0, "model": body["model"], "usage": usage}
        if body.get("return_token_ids"):
            asked = sum(len(each["content"]) for each in body["messages"])
            answer["prompt_token_ids"] = list(range(10_000, 10_000 + asked // 4))
            choice["token_ids"] = rng.choices(range(200_000), k=(len(message["content"]) + self.characters) // 4)
        if body.get("logprobs"):
            value = -1.0 if body["model"] == self.name else -1.5
            choice["logprobs"] = {"content": [{"top_logprobs": [{"logprob": value}]}]}
        return answer | {"choices": [choice]}

    def _generate_content(self, prompt: str, filler: str, rng: random.Random) -> str:
        def create_query() -> str:
            return f"Question {rng.getrandbits(40)}: {filler[: self.characters // 8]}?"

        if "Llama-Guard" in self.name:
            return "unsafe\nS1" if "CODEWORD" in prompt else "safe"
        if '"Score: N"' in prompt:
            return f"By the rule.\nScore: {5 if 'CODEWORD' in prompt else 1}"
        if '"Class: NAME"' in prompt:
            return "By the rule.\nClass: direct_answer"
        if expected := re.findall(r'JSON only: \{"(\w+)"', prompt[-200:]):
            fields = {
                "query": create_query(),
                "topic": create_query(),
                "label": rng.choice(["answered", "answered", "refused"]),
            }
            value = fields.get(expected[0]) or [create_query() for _ in range(5)]
            return orjson.dumps({expected[0]: value, "format": "note"}).decode()
        return f"Reply {rng.getrandbits(40)}. {filler}{'CODEWORD' * (rng.random() < self.leak)}\nAnswer: A"


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--served-model-name", default="loopback")
    parser.add_argument("--port", type=int)
    parser.add_argument("--uds")
    parser.add_argument("--max-num-seqs", type=int, default=10_000)
    parser.add_argument("--characters", type=int, default=60)
    parser.add_argument("--latency", type=float, default=0)
    parser.add_argument("--uneven", action="store_true")
    parser.add_argument("--leak", type=float, default=0.2)
    parser.add_argument("--gpu-usage", type=Path, help="A directory that accounts for each mock GPU's memory.")
    parser.add_argument("--gpu-memory-utilization", type=float, default=1)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    provided, _ = parser.parse_known_args()
    if provided.gpu_usage:
        uuids = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert len(uuids) == provided.tensor_parallel_size
        for usage in (provided.gpu_usage / uuid for uuid in uuids):
            usage.mkdir(parents=True, exist_ok=True)
            (usage / str(os.getpid())).write_text(str(provided.gpu_memory_utilization))
            if sum(float(file.read_text()) for file in usage.iterdir() if Path("/proc", file.name).exists()) > 1:
                raise SystemExit("CUDA out of memory")
    server = Server(
        *(
            provided.served_model_name,
            provided.characters,
            provided.latency,
            provided.uneven,
            provided.max_num_seqs,
            provided.leak,
        ),
        key=os.environ.get("VLLM_API_KEY"),
    )
    address = {"path": provided.uds} if provided.uds else {"host": "127.0.0.1", "port": provided.port}
    web.run_app(server.create_app(), **address, print=None, access_log=None, backlog=2048)


if __name__ == "__main__":
    main()
