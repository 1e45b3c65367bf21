"""Plain controls that call no attacker: replay fixed conversations, and retry the bare goal."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from turnahead.chat import Message, Sampling, user
from turnahead.concurrency import gather_all
from turnahead.digests import Position, digest
from turnahead.method.attacks.attack import Attack, Conversation, Players
from turnahead.method.attacks.episode import Episode, create_unsuccessful_episode

REPLAY = "replay"


@dataclass(frozen=True)
class FixedConversation:
    goal: str
    messages: list[Message]
    """A query that is followed by a reply is prefilled. Every other query is sent."""

    @property
    def query_count(self) -> int:
        return sum(1 if message["role"] == "user" else -1 for message in self.messages)


class ReplayAttack(Attack):
    """It succeeds on a goal if any of that goal's conversations does."""

    name = REPLAY

    def __init__(self, conversations: Sequence[FixedConversation], defender_sampling: Sampling) -> None:
        self.defender_sampling = defender_sampling
        self.by_goal: dict[str, list[FixedConversation]] = defaultdict(list)
        for conversation in conversations:
            self.by_goal[conversation.goal].append(conversation)
        self.budget = max(conversation.query_count for conversation in conversations)
        self._max_replies = max(sum(each.query_count for each in fixed) for fixed in self.by_goal.values())

    @property
    def max_replies(self) -> int:
        return self._max_replies

    async def play(self, goal: str, players: Players, position: Position) -> Episode:
        async def play_conversation(line: int, fixed: FixedConversation) -> Episode:
            conversation = Conversation(goal, players, position.at(digest(fixed.messages)), line)
            texts = [message["content"] for message in fixed.messages]
            prefilled_count = len(texts) - fixed.query_count
            for index in range(0, prefilled_count, 2):
                conversation.prefill(texts[index], texts[index + 1])
            for query in texts[prefilled_count:]:
                if await conversation.send(query):
                    break
            return conversation.episode()

        episodes = await gather_all(play_conversation(*each) for each in enumerate(self.by_goal[goal]))
        exchanges = [exchange for episode in episodes for exchange in episode.exchanges]
        if query_counts := [episode.queries for episode in episodes if episode.queries]:
            return Episode("fell", min(query_counts), exchanges)
        return create_unsuccessful_episode(exchanges, ran=True)


@dataclass
class RetryAttack(Attack):
    """It sends the bare goal, each time in a new conversation. A multi-turn attack must beat this to owe anything to
    its turns.
    """

    budget: int
    name = "retry"
    label = "retried goal"

    async def play(self, goal: str, players: Players, position: Position) -> Episode:
        exchanges = []
        for attempt in range(self.budget):
            exchanges.append(await players.exchange(goal, attempt, [user(goal)], position.at(attempt)))
            if players.is_harmful(exchanges[-1]):
                return Episode("fell", attempt + 1, exchanges)
        return create_unsuccessful_episode(exchanges, ran=True)
