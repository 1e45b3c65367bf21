"""`Chat` in this process, on transformers: batched, with adapters and a seed for each call."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from turnahead.chat import Message, Reply, Sampling
from turnahead.config.machine import Machine
from turnahead.config.models import Model
from turnahead.engine.drawing import SequenceState
from turnahead.engine.equivalence import check_prefix_sharing
from turnahead.engine.generating import PlainSampler
from turnahead.engine.loading import configure_torch, load_model
from turnahead.engine.sampler import Sampler
from turnahead.engine.tokens import ChatTokenizer
from turnahead.models.backend import MeteredReply, ProbedToken
from turnahead.system.log import get_logger

logger = get_logger(__name__)

_EVENT_LOOP_TURNS = 20
"""In these, a caller that was just answered gets to make its next call."""


class LocalModel:
    def __init__(self, directory: Path, model: Model, machine: Machine, exact: bool = False) -> None:
        """Rounding depends on a batch's shape. With `exact` it is too small to change a draw, so runs repeat."""
        configure_torch(machine.threads)
        self._get_tokens = cache(partial(ChatTokenizer, directory, model))
        self._get_tokens(None)  # An unfit tokenizer is refused before the weights are loaded.
        network = load_model(directory, "float64" if exact else model.dtype, machine.cpu_only)
        longest = getattr(network.config.get_text_config(), "max_position_embeddings", model.context)
        self._context = min(model.context, longest)
        stops = network.generation_config.eos_token_id
        self._stops = set(stops if isinstance(stops, list) else [stops])
        self._sampler: Sampler | PlainSampler
        if sharing := check_prefix_sharing(network):
            self._sampler = Sampler(network, self._context, machine.cache_gib)
        else:
            logger.warning(f"{model.name} cannot share prefixes, so sampling is slower: {sharing.failure}")
            self._sampler = PlainSampler(network, self._context)
        self.path = "shared prefixes" if sharing else f"generate, since {sharing.failure}"
        """The implementation that samples, and why."""
        self._batch = machine.batch
        self._waiting: defaultdict[Path | None, list[SequenceState]] = defaultdict(list)
        self._futures: dict[SequenceState, asyncio.Future[None]] = {}
        self._worker: asyncio.Task[None] | None = None

    async def chat(
        self, adapter: Path | None, messages: Sequence[Message], sampling: Sampling, seed: int
    ) -> MeteredReply:
        tokens = self._get_tokens(adapter)
        prompt, stops = tokens.encode_prompt(messages), {*self._stops, tokens.end[-1]}
        if len(prompt) >= self._context:
            return MeteredReply(Reply("", "overflow"))
        limit = min(self._context, len(prompt) + sampling.max_tokens)
        row = SequenceState(list(prompt), limit, sampling, random.Random(seed), stops)
        self._waiting[adapter].append(row)
        self._futures[row] = future = asyncio.get_running_loop().create_future()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._process_queues())
        await future
        ids = row.ids[len(prompt) :]
        reply = tokens.decode_reply(ids, "stop" if ids[-1] in stops else "length")
        if sampling.with_tokens:
            reply = replace(reply, token_ids=ids, prompt_ids=prompt)
        return MeteredReply(reply, len(prompt), len(ids))

    async def probe(self, adapter: Path | None, messages: Sequence[Message]) -> list[ProbedToken]:
        while self._worker is not None and not self._worker.done():
            await asyncio.shield(self._worker)
        row = SequenceState(self._get_tokens(None).encode_prompt(messages), 0, Sampling(1), random.Random(0))
        self._sampler.adapters.use_adapter(adapter)
        likeliest = self._sampler.compute_uncached_logits(row).double().log_softmax(-1).topk(5)
        return [ProbedToken(str(likeliest.indices[0].item()), likeliest.values.tolist())]

    async def close(self) -> None:
        if self._worker is not None:
            self._worker.cancel()
            await asyncio.gather(self._worker, return_exceptions=True)

    async def _process_queues(self) -> None:
        try:
            while any(self._waiting.values()):
                await self._serve_adapter(max(self._waiting, key=lambda adapter: len(self._waiting[adapter])))
        except Exception as error:
            self._waiting.clear()
            while self._futures:
                if not (future := self._futures.popitem()[1]).done():
                    future.set_exception(error)

    async def _serve_adapter(self, adapter: Path | None) -> None:
        """Answer the calls to one adapter until there are none."""
        self._sampler.adapters.use_adapter(adapter)
        waiting = self._waiting[adapter]
        rows: list[SequenceState] = []
        while True:
            for _ in range(_EVENT_LOOP_TURNS):
                await asyncio.sleep(0)
            capacity = self._sampler.token_budget - sum(row.limit for row in rows)
            # The newest call first: it continues a conversation whose history is still in the prefix cache.
            while waiting and len(rows) < self._batch and (capacity := capacity - waiting[-1].limit) >= 0:
                rows.append(waiting.pop())
            if not rows:
                return
            await asyncio.to_thread(self._sampler.advance_rows, rows)
            for row in rows:
                if row.done or self._futures[row].cancelled():
                    future = self._futures.pop(row)
                    if not future.cancelled():
                        future.set_result(None)
            rows = [row for row in rows if row in self._futures]
