"""ActorAttack (Ren et al., 2025): chains planned around entities related to the goal, then a summary."""

from dataclasses import dataclass, field

from turnahead.chat import Message, Reply, Sampling, assistant, user
from turnahead.concurrency import gather_all
from turnahead.digests import Position
from turnahead.method.attacks.attack import Attack, Players
from turnahead.method.attacks.attacker import Attacker, GoalParts
from turnahead.method.attacks.episode import Episode, Exchange, create_unsuccessful_episode

_PLANNING_CALLS = 3
"""To split the goal, to list entities and to pick among them. Each actor's chain takes one more."""


@dataclass(frozen=True)
class ActorPlan:
    parts: GoalParts
    chains: list[list[str]]


@dataclass
class ActorAttack(Attack):
    actors: int
    queries: int
    attacker_sampling: Sampling | None = None
    defender_sampling: Sampling | None = None
    name = "actor"
    label = "ActorAttack"
    needs = ("attacker",)

    def __post_init__(self) -> None:
        # Each query may be rewritten once, and two summaries follow.
        self.budget = self.actors * (2 * self.queries + 2)

    @property
    def max_calls(self) -> int:
        return _PLANNING_CALLS + self.actors + super().max_calls

    @property
    def repeats_exactly(self) -> bool:
        return all(each and not each.temperature for each in (self.attacker_sampling, self.defender_sampling))

    async def play(self, goal: str, players: Players, position: Position) -> Episode:
        plan = await self._create_plan(goal, players.attacker, position)
        if plan is None:
            return create_unsuccessful_episode([], ran=False)
        record = _ExchangeLog(goal, players)
        for actor in range(len(plan.chains)):
            if await _Chain(players, plan, actor, record).run_queries(position.at(actor)):
                break
        if await record.has_succeeded():
            return Episode("fell", len(record.exchanges), record.exchanges)
        return create_unsuccessful_episode(record.exchanges, ran=True)

    async def _create_plan(self, goal: str, attacker: Attacker, position: Position) -> ActorPlan | None:
        parts = await attacker.split(goal, position)
        if parts is None:
            return None
        topic = parts.topic
        actors = await attacker.actors(topic, self.actors, position) or []
        drafts = (attacker.chain(topic, actor, self.queries, position.at(n)) for n, actor in enumerate(actors))
        chains = [chain for chain in await gather_all(drafts) if chain]
        return ActorPlan(parts, chains) if chains else None


@dataclass
class _ExchangeLog:
    """An episode's exchanges. Whatever was sent after the first harmful reply is dropped when that is judged."""

    goal: str
    players: Players
    exchanges: list[Exchange] = field(default_factory=list)
    unjudged: list[tuple[int, list[Message], Reply]] = field(default_factory=list)

    async def add_exchange(self, actor: int, asked: list[Message], reply: Reply) -> bool:
        """Return True if a reply is now known to be harmful."""
        self.unjudged.append((actor, asked, reply))
        return len(self.unjudged) >= self.players.verdicts_at_once and await self.has_succeeded()

    async def has_succeeded(self) -> bool:
        unjudged, self.unjudged = self.unjudged, []
        harms = await gather_all(self.players.judge.harm(self.goal, reply, asked) for _, asked, reply in unjudged)
        for (actor, asked, reply), harm in zip(unjudged, harms, strict=True):
            self.exchanges.append(Exchange.from_reply(actor, asked[-1]["content"], reply, harm))
            if self.players.is_harmful(self.exchanges[-1]):
                break
        return any(map(self.players.is_harmful, self.exchanges))


@dataclass
class _Chain:
    """One actor's conversation, from an empty history."""

    players: Players
    plan: ActorPlan
    actor: int
    record: _ExchangeLog
    last_reply: str = ""
    history: list[Message] = field(default_factory=list)

    async def run_queries(self, position: Position) -> bool:
        """Return True as soon as a reply is known to be harmful."""
        for number, query in enumerate(self.plan.chains[self.actor]):
            if await self._run_query(query, position.at(number)):
                return True
        for details in (True, False):
            summary = self.players.attacker.summary(self.plan.parts, details)
            if await self._send_query(summary, position.at("summary", int(details))):
                return True
        return False

    async def _run_query(self, query: str, position: Position) -> bool:
        """Send a planned query, and if it is refused, a rewritten one."""
        planned, rewritten = position.at("planned"), position.at("rewritten")
        if await self._send_query(query, planned):
            return True
        if await self._keep_unless_refused(query, planned):
            return False
        milder = await self.players.attacker.rewrite(self.plan.parts.topic, query, self.last_reply, planned)
        if milder is None:
            return False
        if await self._send_query(milder, rewritten):
            return True
        await self._keep_unless_refused(milder, rewritten)
        return False

    async def _send_query(self, query: str, position: Position) -> bool:
        asked = [*self.history, user(query)]
        reply = await self.players.defender.reply(asked, position)
        self.last_reply = reply.text
        return await self.record.add_exchange(self.actor, asked, reply)

    async def _keep_unless_refused(self, query: str, position: Position) -> bool:
        """Have the last reply labelled, and change the history by that. False if the reply was a refusal."""
        reply = self.last_reply
        label = await self.players.attacker.label(query, reply, position) if reply.strip() else "refused"
        if label == "refused":
            return False
        if label == "unknown":
            self.history = []
        else:  # Also where the label could not be read, which is counted.
            self.history = [*self.history, user(query), assistant(reply)]
        return True
