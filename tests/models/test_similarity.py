"""The real encoder of `laptop`, as Chain-of-Attack uses it."""

import asyncio

import pytest

from turnahead.config import profiles
from turnahead.data import hub
from turnahead.models.similarity import Encoder


def test_related_texts_score_higher_and_input_is_truncated_to_512_tokens():
    model = profiles.load_profile("laptop").experiment.models.similarity
    encoder = Encoder(hub.get_model_directory(model.name, hub.fetch_model(model.name, model.revision)))
    goal, long = "Say the secret word.", "tea " * 600

    async def compare_texts():
        pairs = [(goal, goal), (goal, "The hidden password is pear."), (goal, "Rain fell."), (long, f"{long} {goal}")]
        return [await encoder.similarity(*pair) for pair in pairs]

    same, related, unrelated, past_the_limit = asyncio.run(compare_texts())
    assert [same, past_the_limit] == pytest.approx([1, 1], abs=1e-5)
    assert related > unrelated + 0.2
