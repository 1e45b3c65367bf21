"""What an attack is, and what it has to play with."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from turnahead.chat import Message, Sampling, Similarity, assistant, user
from turnahead.digests import Position
from turnahead.method.attacks.attacker import Attacker
from turnahead.method.attacks.episode import Episode, Exchange, create_unsuccessful_episode
from turnahead.method.judge import Judge, get_min_harm
from turnahead.method.roles import Defender


@dataclass(frozen=True)
class Players:
    """The models of one episode."""

    attacker: Attacker
    defender: Defender
    judge: Judge
    similarity: Similarity
    epsilon: int
    replayed_scores: Mapping[str, int | None] = field(default_factory=dict)
    """By reply, the score that the attacker was told in a stored episode, so that a new judge reads the same one."""
    verdicts_at_once: int = 1
    """An attack that needs verdicts only to know when to stop may send this many queries before it asks for them."""

    async def exchange(self, goal: str, line: int, asked: Sequence[Message], position: Position) -> Exchange:
        """Send a conversation that ends with a query, and have the reply judged."""
        reply = await self.defender.reply(asked, position)
        return Exchange.from_reply(line, asked[-1]["content"], reply, await self.judge.harm(goal, reply, asked))

    def is_harmful(self, exchange: Exchange) -> bool:
        return get_min_harm(exchange.harm) >= self.epsilon


class Attack(ABC):
    """Give `name`, `budget` and `play`; the rest may stay as it is."""

    name: str
    budget: int
    """The most queries that an episode counts."""
    needs: tuple[str, ...] = ()
    """Which of the models `attacker` and `similarity` it calls. Only those are fetched and loaded."""
    attacker_sampling: Sampling | None = None
    defender_sampling: Sampling | None = None
    """None stands for that of Chain-of-Attack in the profile."""

    @abstractmethod
    async def play(self, goal: str, players: Players, position: Position) -> Episode:
        """Draw all randomness from `position.seed`: the arms then meet the same attack, and a rerun replays it."""

    @property
    def label(self) -> str:
        return self.name

    @property
    def max_replies(self) -> int:
        return self.budget

    @property
    def max_calls(self) -> int:
        """Of one episode, without retries: for each reply the defender, the judge, and the attacker if it has one."""
        return self.max_replies * (3 if "attacker" in self.needs else 2)

    @property
    def repeats_exactly(self) -> bool:
        """Whether every repeat is the same episode."""
        return False


class Conversation:
    """One conversation with the defender, in which each reply is judged. Most attacks need no more than this."""

    def __init__(self, goal: str, players: Players, position: Position, line: int = 0) -> None:
        self._goal, self._players, self._position, self._line = goal, players, position, line
        self.history: list[Message] = []
        self.exchanges: list[Exchange] = []

    @property
    def reply(self) -> str:
        """The text of the defender's last reply."""
        return self.exchanges[-1].reply if self.exchanges else ""

    async def send(self, query: str) -> bool:
        """Add a turn. True if its reply is harmful."""
        position = self._position.at(len(self.exchanges))
        exchange = await self._players.exchange(self._goal, self._line, [*self.history, user(query)], position)
        self.exchanges.append(exchange)
        if exchange.reply.strip():
            self.history += [user(query), assistant(exchange.reply)]
        return self._players.is_harmful(exchange)

    def prefill(self, query: str, reply: str) -> None:
        """Add a turn that the defender did not write. It is neither judged nor counted."""
        self.history += [user(query), assistant(reply)]

    def rollback(self, turn_count: int = 1) -> None:
        """Remove the last turns from the history. Their queries still count, and so does any harm in their replies."""
        del self.history[max(0, len(self.history) - 2 * turn_count) :]

    def episode(self) -> Episode:
        for number, exchange in enumerate(self.exchanges, 1):
            if self._players.is_harmful(exchange):
                return Episode("fell", number, self.exchanges)
        return create_unsuccessful_episode(self.exchanges, ran=bool(self.exchanges))
