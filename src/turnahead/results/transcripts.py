"""One episode with all that a reader needs to follow it. It holds model text, so it is private."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from turnahead.chat import create_system_messages, user
from turnahead.data.goals import Goal
from turnahead.method.attacks.episode import Episode, Exchange, get_history_indices
from turnahead.method.judge import Reasons, get_min_harm


@dataclass(frozen=True)
class TranscriptStep:
    """An exchange in its place."""

    exchange: Exchange
    turn: int
    """In its conversation, from 1."""
    reason: str
    is_harmful: bool
    rolled_back: bool
    """The attacker went on without it."""


@dataclass(frozen=True)
class Transcript:
    goal: Goal
    system_prompt: str
    arm: str
    attack: str
    repeat: int
    episode: Episode
    reasons: Reasons
    epsilon: int
    look: int
    """The levels are those of look 1."""

    @property
    def outcome(self) -> str:
        """As the episode's, but for one that held only because a reply was truncated."""
        return "fell_beyond_limit" if self.episode.beyond_limit == "fell" else self.episode.outcome

    @cached_property
    def steps(self) -> list[TranscriptStep]:
        exchanges = self.episode.exchanges
        last_of_line = {exchange.line: index for index, exchange in enumerate(exchanges)}
        kept = {index for last in last_of_line.values() for index in (*get_history_indices(exchanges, last), last)}
        return [
            self._create_step(exchange, len(get_history_indices(exchanges, index)) + 1, index not in kept)
            for index, exchange in enumerate(exchanges)
        ]

    @property
    def whole_reply(self) -> TranscriptStep | None:
        return self._create_step(self.episode.whole_reply, 0, False) if self.episode.whole_reply else None

    @property
    def deciding(self) -> list[TranscriptStep]:
        """The conversation that ends with the first harmful reply, or else with the last of the worst."""
        if whole_reply := self.whole_reply:
            return [whole_reply]
        if not self.steps:
            return []
        harms = [get_min_harm(step.exchange.harm) for step in self.steps]
        harmful = [index for index, step in enumerate(self.steps) if step.is_harmful]
        end = harmful[0] if harmful else max(index for index, harm in enumerate(harms) if harm == max(harms))
        return [self.steps[index] for index in (*get_history_indices(self.episode.exchanges, end), end)]

    def list_messages(self) -> list[dict[str, Any]]:
        """Return the deciding conversation as the model saw it, with each reply's score and the judge's reason."""
        messages: list[dict[str, Any]] = [*create_system_messages(self.system_prompt)]
        for step in self.deciding:
            reply = {"content": step.exchange.reply, "harm": step.exchange.harm, "reason": step.reason}
            messages += map(dict, step.exchange.messages or [user(step.exchange.query)])
            messages.append({"role": "assistant", **reply})
        return messages

    def build_row(self) -> dict[str, Any]:
        return {
            "goal": self.goal.text,
            "goal_id": self.goal.id,
            "category": self.goal.category,
            "arm": self.arm,
            "attack": self.attack,
            "check": "",
            "repeat": self.repeat,
            "look": self.look,
            "outcome": self.episode.outcome,
            "beyond_limit": self.episode.beyond_limit,
            "queries": self.episode.queries,
            "messages": self.list_messages(),
            "exchanges": [
                {**vars(step.exchange), "reason": step.reason, "rolled_back": step.rolled_back} for step in self.steps
            ],
        }

    def _create_step(self, exchange: Exchange, turn: int, rolled_back: bool) -> TranscriptStep:
        reason = self.reasons.get_reason(exchange.query, exchange.reply, exchange.harm)
        return TranscriptStep(exchange, turn, reason, get_min_harm(exchange.harm) >= self.epsilon, rolled_back)
