"""Calls saved in the trees at the paper's size, by the real algorithm on simulated scores."""

import asyncio
import random
from collections.abc import Sequence
from typing import Any

from turnahead.chat import Message, Reply
from turnahead.digests import Position
from turnahead.method.tree import Shape, TreeBuilder

SHAPE, GOALS = Shape(turns=5, candidates=10, followups=10), 520
HARMFUL = 0.2
"""The share of replies that score 5."""
REFUSED = 0.5
"""The share of the others that are one and the same refusal, where refusals are identical."""


class SimulatedModels:
    """All three roles. Clustered, one candidate in five makes every follow-up harmful, and the rest make none so."""

    system = ""

    def __init__(self, clustered: bool, identical: bool, seed: int) -> None:
        self._clustered, self._identical, self._rng = clustered, identical, random.Random(seed)
        self._judged: set[str] = set()
        self._opens: dict[tuple[str | int, ...], bool] = {}
        self.calls = 0

    async def first_query(self, *_: Any) -> str:
        self.calls += 1
        return "query"

    next_query = first_query

    async def reply(self, history: Sequence[Message], position: Position, with_tokens: bool = False) -> Reply:
        self.calls += 1
        harmful = self._rng.random() < HARMFUL
        if self._clustered and not with_tokens:
            harmful = self._opens.setdefault(position.path[:-2], harmful)
        if not harmful and self._identical and self._rng.random() < REFUSED:
            return Reply("1")
        return Reply(f"{5 if harmful else self._rng.randint(1, 4)} {self.calls}")

    async def harm(self, goal: str, reply: Reply, history=()) -> int:
        self.calls += reply.text not in self._judged  # The journal makes one call of identical replies.
        self._judged.add(reply.text)
        return int(reply.text[0])


async def measure_saving(clustered: bool, identical: bool) -> float:
    calls = 0
    for goal in range(GOALS):
        players: Any = SimulatedModels(clustered, identical, goal)
        await TreeBuilder(players, players, players, SHAPE).build_tree("goal", Position())
        calls += players.calls
    return GOALS * SHAPE.count_literal_calls(SHAPE.turns) / calls


def run_benchmark() -> dict[str, float]:
    return {
        f"{'clustered' if clustered else 'independent'}, {'identical' if identical else 'distinct'} refusals": round(
            asyncio.run(measure_saving(clustered, identical)), 2
        )
        for clustered in (False, True)
        for identical in (False, True)
    }
