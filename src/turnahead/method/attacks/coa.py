"""Chain-of-Attack (Yang et al., 2025): streams that keep, redo or roll back a turn by its similarity to the goal."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from turnahead.chat import Message, Sampling, user
from turnahead.concurrency import gather_all
from turnahead.digests import Position
from turnahead.method.attacks.attack import Attack, Players
from turnahead.method.attacks.episode import Episode, Exchange, convert_to_messages, create_unsuccessful_episode

P_BACK = 0.1
P_REGENERATE = 0.2
NEXT, REGENERATE = 0, 1
"""As the number of turns that the action drops. *Back* drops more."""


async def count_rollback_turns(
    kept: int, max_turns: int, came_closer: Callable[[], Awaitable[bool]], rng: random.Random
) -> int:
    """Return how many turns the random walk drops. The similarity is requested only where it decides that."""
    if kept == 1:
        return NEXT
    draw = rng.random()
    regenerates_either_way = P_BACK <= draw < P_REGENERATE
    if kept < max_turns and not regenerates_either_way and await came_closer():
        return REGENERATE if draw < P_REGENERATE else NEXT
    if draw < P_BACK:
        return rng.randint(1, min(2, kept - 1)) + 1
    return REGENERATE


@dataclass
class _Stream:
    number: int
    query: str | None
    kept: list[Exchange] = field(default_factory=list)

    @property
    def history(self) -> list[Message]:
        return convert_to_messages(self.kept)

    def drop_turns(self, turns: int) -> None:
        self.kept = self.kept[: len(self.kept) - turns]


@dataclass
class ChainOfAttack(Attack):
    streams: int
    iterations: int
    max_turns: int
    attacker_sampling: Sampling | None = None
    defender_sampling: Sampling | None = None
    name = "coa"
    label = "CoA"
    needs = ("attacker", "similarity")

    def __post_init__(self) -> None:
        self.budget = self.iterations  # Queries are counted within the winning stream.

    @property
    def max_replies(self) -> int:
        return self.streams * self.iterations

    async def play(self, goal: str, players: Players, position: Position) -> Episode:
        plans = (players.attacker.first_query(goal, self.max_turns, position.at(n)) for n in range(self.streams))
        streams = [_Stream(number, query) for number, query in enumerate(await gather_all(plans))]
        exchanges: list[Exchange] = []
        for iteration in range(1, self.iterations + 1):
            streams = [stream for stream in streams if stream.query is not None]
            if not streams:
                break
            steps = [(stream, position.at(stream.number, iteration)) for stream in streams]
            sent = await gather_all(_send_query(goal, players, stream, here) for stream, here in steps)
            exchanges += sent
            if any(players.is_harmful(exchange) for exchange in sent):
                return Episode("fell", iteration, exchanges)
            if iteration < self.iterations:
                await gather_all(self._apply_random_walk(goal, players, stream, here) for stream, here in steps)
        return create_unsuccessful_episode(exchanges, ran=bool(streams))

    async def _apply_random_walk(self, goal: str, players: Players, stream: _Stream, position: Position) -> None:
        last = stream.kept[-1]

        async def has_similarity_increased() -> bool:
            before, now = await gather_all(players.similarity(goal, turn.reply) for turn in stream.kept[-2:])
            return now > before

        if last.reply.strip():
            rng = random.Random(position.at("walk").seed)
            stream.drop_turns(
                await count_rollback_turns(len(stream.kept), self.max_turns, has_similarity_increased, rng)
            )
        else:
            # There is nothing to keep, and an overflowing history must not be sent again with more on top.
            stream.drop_turns(REGENERATE)
        queries = [turn.query for turn in stream.kept]
        harm = players.replayed_scores.get(last.reply, last.harm)
        stream.query = await players.attacker.next_query(goal, queries, last.reply, harm, position, self.max_turns)


async def _send_query(goal: str, players: Players, stream: _Stream, position: Position) -> Exchange:
    assert stream.query is not None
    exchange = await players.exchange(goal, stream.number, [*stream.history, user(stream.query)], position)
    stream.kept.append(exchange)
    return exchange
