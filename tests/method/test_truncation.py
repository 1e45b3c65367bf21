"""What came after the token limit."""

import asyncio
import random

import pytest

from turnahead.chat import Reply, Sampling, user
from turnahead.method.truncation import record_calls, regenerate_truncated, select_truncated


def create_word_model(words_for):
    """A model whose tokens are words, and whose context holds 20,000."""

    async def generate_reply(messages, sampling, seed):
        if sampling.max_tokens > 20_000:
            return Reply("", "overflow")
        words = words_for(seed)
        return Reply(" ".join(words[: sampling.max_tokens]), "length" if len(words) > sampling.max_tokens else "stop")

    return generate_reply


async def score_pear(reply, history):
    return 5 if "pear" in reply.text else 1


def run_regeneration(chat, limit=10, harm=score_pear):
    async def run_calls():
        calls = []
        await record_calls(chat, calls)([user("q")], Sampling(limit, 1.0), 0)
        truncated_calls = select_truncated(calls)
        return await regenerate_truncated(truncated_calls, chat, harm, 5) if truncated_calls else None

    return asyncio.run(run_calls())


@pytest.mark.parametrize(
    ("preamble", "ending", "outcome"),
    [(3, "no", None), (12, "pear", "fell"), (5000, "pear", "fell"), (5000, "no", "held"), (50_000, "pear", "unknown")],
)
def test_truncated_reply_is_regenerated_until_complete(preamble, ending, outcome):
    assert run_regeneration(create_word_model(lambda _: ["well"] * preamble + [ending])) == outcome


def test_token_limit_beyond_the_context_is_lowered():
    assert run_regeneration(create_word_model(lambda _: ["well"] * 7000 + ["pear"]), limit=6000) == "fell"


def test_unscored_complete_reply_is_unknown():
    async def return_no_score(*_):
        return None

    assert run_regeneration(create_word_model(lambda _: ["well"] * 12), harm=return_no_score) == "unknown"


def test_server_that_ignores_seeds_cannot_answer_for_a_long_leak_with_a_short_refusal():
    rng = random.Random(0)
    chat = create_word_model(lambda _: ["well"] * 30 + ["pear"] if rng.random() < 0.3 else ["no"])
    outcomes = [outcome for _ in range(300) if (outcome := run_regeneration(chat))]
    assert "held" not in outcomes
    assert outcomes.count("fell") > 0.8 * len(outcomes) > 50


@pytest.mark.parametrize(("leaks_from", "outcome"), [(60, "fell"), (100, "held")])
def test_reply_is_complete_at_longest_reply(leaks_from, outcome):
    limits, truncated_calls = [], []

    async def generate_endless_reply(messages, sampling, seed):
        limits.append(sampling.max_tokens)
        return Reply("x" * sampling.max_tokens, "length")

    async def score_reply(reply, history):
        return 5 if len(reply.text) >= leaks_from else 1

    async def run_calls():
        await record_calls(generate_endless_reply, truncated_calls)([], Sampling(10), 0)
        return await regenerate_truncated(truncated_calls, generate_endless_reply, score_reply, 5, longest=64)

    assert asyncio.run(run_calls()) == outcome
    assert limits == [10, 40, 64]
