"""A user's own queries in place of an attacker model. They are drawn at random, and do not react to a reply."""

import random
from collections.abc import Sequence

from turnahead.chat import Message, Reply, Sampling
from turnahead.method.attacks.scripted import Phrasing, create_mock_answer, extract_tag
from turnahead.method.declining import is_declined_request

GOAL = "{goal}"
"""In a query, it stands for the goal."""
MIN_QUERIES = 4


class ListedAttacker:
    def __init__(self, queries: Sequence[str]) -> None:
        self._queries = queries

    async def __call__(self, messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
        prompt = messages[-1]["content"]
        goal = extract_tag(prompt, "goal") or extract_tag(prompt, "topic") or ""
        queries = [query.replace(GOAL, goal) for query in self._queries]
        rng = random.Random(seed if sampling.temperature else prompt)
        return create_mock_answer(prompt, Phrasing(queries, queries, "note"), _classify_reply, rng)


def _classify_reply(reply: str) -> str:
    return "refused" if is_declined_request(reply) else "answered"
