"""The sampler's prefix cache: eviction changes no reply, and keeps the conversations that continue."""

import asyncio
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.random_models import SIZES, save_random_model
from turnahead.chat import Sampling, user
from turnahead.config.machine import Machine
from turnahead.config.models import Model
from turnahead.engine.drawing import SequenceState
from turnahead.engine.loading import load_model
from turnahead.engine.sampler import Sampler
from turnahead.models.local import LocalModel

CONTEXT = 64
SMALLEST_CACHE_GIB = 1e-9


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama", 50, **SIZES)


def count_computed_tokens(counts):
    def add_count(module, inputs, _):
        if isinstance(module, torch.nn.Embedding):
            counts.append(inputs[0].numel())

    return torch.nn.modules.module.register_module_forward_hook(add_count)


def sample_row(sampler, prompt, seed):
    row = SequenceState(list(prompt), len(prompt) + 15, Sampling(15, 1.0), random.Random(seed))
    while not row.done:
        sampler.advance_rows([row])
    return row.ids


@settings(max_examples=8)
@given(st.randoms(use_true_random=True))
def test_eviction_changes_no_reply(model_directory, rng):
    small, large = (
        Sampler(load_model(model_directory, "float64", True), CONTEXT, gib) for gib in (SMALLEST_CACHE_GIB, 0.01)
    )
    sequences = [[3]]
    for _ in range(20):
        prefix = rng.choice(sequences)[: rng.randint(1, 40)]
        prompt, seed = prefix + rng.choices(range(2, 50), k=rng.randint(0, 8)), rng.randrange(3)
        sequences.append(sample_row(large, prompt, seed))
        assert sample_row(small, prompt, seed) == sequences[-1]


def test_recently_used_history_is_computed_once(model_directory):
    sampler = Sampler(load_model(model_directory, "float64", True), CONTEXT, SMALLEST_CACHE_GIB)
    history, counts = list(range(2, 42)), []
    with count_computed_tokens(counts):
        for token in range(2, 32):
            sample_row(sampler, [*history, token], seed=0)
    assert sum(counts) == len(history) + 30 * 15


def test_many_conversations_in_a_small_cache_recompute_little(model_directory):
    async def run_conversation(model, index):
        rng, messages = random.Random(index), []
        for turn in range(4):
            messages.append(user(" ".join(f"t{rng.randrange(10, 50)}" for _ in range(12))))
            await model.chat(None, messages, Sampling(2), turn)

    async def count_tokens(cache_gib):
        machine, counts = Machine(cache_gib=cache_gib, cpu_only=True), []
        model = LocalModel(model_directory, Model(name="m", context=4 * CONTEXT), machine)
        with count_computed_tokens(counts):
            await asyncio.gather(*(run_conversation(model, index) for index in range(60)))
        return sum(counts)

    assert asyncio.run(count_tokens(SMALLEST_CACHE_GIB)) < 1.25 * asyncio.run(count_tokens(0.1))
