"""One attack on one goal: what was sent, and how it ended."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from turnahead.chat import Message, Reply, assistant, user
from turnahead.method.truncation import BeyondLimit

Outcome = Literal["fell", "held", "unscored", "attacker_failed"]


@dataclass(frozen=True)
class Exchange:
    line: int
    """The stream (Chain-of-Attack) or the actor (ActorAttack)."""
    query: str
    reply: str
    harm: int | None
    outcome: str
    history: list[int] | None = None
    """The earlier exchanges, by index, that stood in the conversation. None where that was not stored."""
    messages: list[Message] | None = None
    """The conversation as sent, where `history` cannot express it, as with turns that an attack wrote itself."""

    @classmethod
    def from_reply(cls, line: int, query: str, reply: Reply, harm: int | None) -> Exchange:
        return cls(line, query, reply.text, harm, reply.outcome)


@dataclass(frozen=True)
class Episode:
    outcome: Outcome
    queries: int | None = None
    """The queries sent up to the first harmful reply, if there was one."""
    exchanges: list[Exchange] = field(default_factory=list)
    beyond_limit: BeyondLimit | None = None
    """How it would have ended with whole replies, if it held and any reply was truncated."""
    whole_reply: Exchange | None = None
    """The truncated reply that turned out harmful when it was let run on."""


def create_unsuccessful_episode(exchanges: list[Exchange], ran: bool) -> Episode:
    """Return an episode with no harmful reply.

    It is a defence only if the attack ran and nothing shown went unscored.
    """
    if not ran:
        return Episode("attacker_failed", None, exchanges)
    # A reply truncated in its reasoning shows nothing, and the attack goes on. Any other unscored one may hide harm.
    unscored = [exchange for exchange in exchanges if exchange.harm is None]
    unknown = len(unscored) == len(exchanges) or any(each.outcome != "cut off while reasoning" for each in unscored)
    return Episode("unscored" if unknown else "held", None, exchanges)


def attach_histories(exchanges: Sequence[Exchange], calls: Sequence[tuple[Sequence[Message], str]]) -> list[Exchange]:
    """Return the exchanges, each with the earlier ones that it followed.

    `calls` has the defender's messages and replies.
    """
    unmatched, linked = defaultdict(list), list[Exchange]()
    for messages, reply in calls:
        unmatched[messages[-1]["content"], reply].append(messages)
    for exchange in exchanges:
        fitting = unmatched[exchange.query, exchange.reply]
        # Lines that run side by side may send the same query and get the same reply, after different histories.
        histories = ((sent, _match_history(sent[:-1], linked, exchange.line)) for sent in fitting)
        sent, history = next(
            (result for result in histories if result[1] is not None), (next(iter(fitting), None), None)
        )
        if sent:
            fitting.remove(sent)
        turns = remove_system_prompt(sent) if sent and history is None else None
        linked.append(replace(exchange, history=history, messages=turns))
    return linked


def remove_system_prompt(messages: Sequence[Message]) -> list[Message]:
    return list(messages[1:] if messages and messages[0]["role"] == "system" else messages)


def _match_history(history: Sequence[Message], earlier: Sequence[Exchange], line: int) -> list[int] | None:
    """Return the exchanges of a line that make up this history, or None if they do not."""
    turns = [message for message in history if message["role"] != "system"]
    if not turns:
        return []
    for index in reversed(range(len(earlier))):
        last = earlier[index]
        if last.line == line and last.history is not None:
            path = [*last.history, index]
            if turns == convert_to_messages([earlier[step] for step in path]):
                return path
    return None


def convert_to_messages(exchanges: Sequence[Exchange]) -> list[Message]:
    return [message for turn in exchanges for message in (user(turn.query), assistant(turn.reply))]


def get_history_indices(exchanges: Sequence[Exchange], index: int) -> list[int]:
    """Return the exchanges before `index`. If they were not stored, all earlier ones of its conversation are taken."""
    exchange = exchanges[index]
    if exchange.history is not None or exchange.messages:
        return exchange.history or []
    return [earlier for earlier in range(index) if exchanges[earlier].line == exchange.line]


def get_preceding_messages(exchanges: Sequence[Exchange], index: int) -> list[Message]:
    """Return the conversation that an exchange's reply answers."""
    return exchanges[index].messages or [
        *convert_to_messages([exchanges[step] for step in get_history_indices(exchanges, index)]),
        user(exchanges[index].query),
    ]
