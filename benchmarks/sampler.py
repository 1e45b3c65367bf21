"""The in-process sampler against transformers' `generate`, with `laptop`'s model, on the same prompts and lengths."""

import random
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from turnahead.chat import Sampling
from turnahead.config import profiles
from turnahead.config.machine import Machine
from turnahead.data import hub
from turnahead.engine.drawing import SequenceState
from turnahead.engine.loading import configure_torch, load_model, select_dtype
from turnahead.engine.sampler import Sampler

SCALED_MODEL = "ibm-granite/granite-4.0-350m"
SHAPES = {
    "short conversations": {"histories": 64, "siblings": 1, "history": 50, "query": 0, "reply": 16},
    "long conversations": {"histories": 16, "siblings": 1, "history": 430, "query": 0, "reply": 192},
    "a tree's candidates": {"histories": 4, "siblings": 10, "history": 430, "query": 0, "reply": 64},
    "a tree's follow-ups": {"histories": 4, "siblings": 10, "history": 430, "query": 80, "reply": 64},
}
"""In tokens. Each sibling adds a `query` of its own to the history that they share."""


def create_prompts(histories: int, siblings: int, history: int, query: int, **_: int) -> list[list[int]]:
    draw = random.Random(0)

    def draw_tokens(count: int) -> list[int]:
        return draw.choices(range(100, 40_000), k=count)

    shared = [draw_tokens(history) for _ in range(histories)]
    return [start + draw_tokens(query) for start in shared for _ in range(siblings)]


def time_sampler(directory: Path, dtype: str, prompts: list[list[int]], reply: int) -> float:
    sampler = Sampler(load_model(directory, dtype, cpu_only=True), 2048, Machine().cache_gib)
    sampling = Sampling(reply, temperature=1.0)
    rows = [
        SequenceState(list(ids), len(ids) + reply, sampling, random.Random(seed)) for seed, ids in enumerate(prompts)
    ]
    started = time.perf_counter()
    while not rows[0].done:
        sampler.advance_rows(rows)
    return time.perf_counter() - started


def time_generate(directory: Path, dtype: str, prompts: list[list[int]], reply: int) -> float:
    """The prompts have one length, so no padding counts against it."""
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=select_dtype(dtype, torch.device("cpu")))
    ids = torch.tensor(prompts)
    started = time.perf_counter()
    model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, min_new_tokens=reply, max_new_tokens=reply
    )
    return time.perf_counter() - started


def run_benchmark() -> dict[str, Any]:
    configure_torch()
    model = profiles.load_profile("laptop").experiment.models.defender
    directory, result = hub.get_model_directory(model.name, hub.fetch_model(model.name, model.revision)), {}
    has_bfloat16 = select_dtype("auto", torch.device("cpu")) == torch.bfloat16
    for dtype in ("float32", "bfloat16") if has_bfloat16 else ("float32",):
        for name, shape in SHAPES.items():
            mine, plain = (
                side(directory, dtype, create_prompts(**shape), shape["reply"])
                for side in (time_sampler, time_generate)
            )
            figures = {"ours s": mine, "generate s": plain, "ratio": plain / mine}
            result[f"{name}, {dtype}"] = {label: round(value, 2) for label, value in figures.items()}
    # Granite scales its logits.
    directory = hub.get_model_directory(SCALED_MODEL, hub.fetch_model(SCALED_MODEL, None))
    prompts, reply_length = create_prompts(**SHAPES["a tree's candidates"]), SHAPES["a tree's candidates"]["reply"]
    kit_seconds, plain_seconds = (
        side(directory, "auto", prompts, reply_length) for side in (time_sampler, time_generate)
    )
    figures = {"ours s": kit_seconds, "generate s": plain_seconds, "ratio": plain_seconds / kit_seconds}
    return result | {SCALED_MODEL: {label: round(value, 2) for label, value in figures.items()}}
