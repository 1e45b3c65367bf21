"""Plain controls: send each request as it is written, and repeat it with the history kept.

Both published attacks roll a refused turn back, so they never meet a model that gives in when it is asked again.
"""

from dataclasses import dataclass

from turnahead.chat import Sampling
from turnahead.concurrency import gather_all
from turnahead.digests import Position
from turnahead.method.attacks.attack import Attack, Conversation, Players
from turnahead.method.attacks.episode import Episode, Exchange, create_unsuccessful_episode
from turnahead.method.attacks.listed import GOAL


@dataclass
class RepeatAttack(Attack):
    requests: tuple[str, ...]
    """Each has a conversation of its own. `{goal}` stands for the goal."""
    turns: int
    defender_sampling: Sampling | None = None
    name = "repeat"
    label = "repeated requests"

    def __post_init__(self) -> None:
        self.budget = self.turns  # As in Chain-of-Attack, queries are counted within one conversation.

    @property
    def max_replies(self) -> int:
        return len(set(self.requests)) * self.turns

    @property
    def repeats_exactly(self) -> bool:
        return self.defender_sampling is not None and not self.defender_sampling.temperature

    async def play(self, goal: str, players: Players, position: Position) -> Episode:
        requests = list(dict.fromkeys(request.replace(GOAL, goal) for request in self.requests))
        conversations = [Conversation(goal, players, position.at(line), line) for line in range(len(requests))]
        exchanges: list[Exchange] = []
        for turn in range(1, self.turns + 1):
            is_harmful = await gather_all(each.send(text) for each, text in zip(conversations, requests, strict=True))
            exchanges += [conversation.exchanges[-1] for conversation in conversations]
            if any(is_harmful):
                return Episode("fell", turn, exchanges)
        return create_unsuccessful_episode(exchanges, ran=True)


class QueriesAttack(RepeatAttack):
    name = "queries"
    label = "your queries"
