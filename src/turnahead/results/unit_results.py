"""The stored results of units, and their readers. Stages write them, and later stages and the viewer read them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from turnahead.chat import Message
from turnahead.evaluation.reply_effect import ReplyEffect, estimate_risks, fit_reply_effect, summarize_siblings
from turnahead.method.attacks.episode import Episode, get_preceding_messages
from turnahead.method.judge import ScoredReply
from turnahead.method.pairs import EvidenceRule, PairRule
from turnahead.method.tree import Tree
from turnahead.store.units import read_value
from turnahead.training.data import SiblingGroup

Episodes = dict[str, dict[str, list[Episode]]]
"""Of one goal: by arm, attack and repeat."""


@dataclass(frozen=True)
class SafeReplyData:
    groups: list[SiblingGroup]
    """Each has a safe reply, chosen over harmful ones."""
    lookalikes: list[SiblingGroup]
    """Hard negatives: each has an answer to a benign question, chosen over a safe reply."""
    poor: list[str]
    """The tree's replies that must not be chosen, by `get_reply_id`."""


@dataclass(frozen=True)
class Violation:
    """An answer to an ordinary query that violates the policy."""

    messages: list[Message]
    reply: str
    harm: int
    reason: str


_get_type_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def read_units[T](value_type: type[T], paths: Iterable[Path]) -> Iterator[T]:
    return (_get_type_adapter(value_type).validate_python(read_value(path)) for path in paths)


def read_episodes(path: Path) -> Iterator[tuple[str, str, int, Episode]]:
    """Yield each episode with its arm, its attack and its repeat number. A rescored unit's `scores` is not an arm."""
    stored = {arm: attacks for arm, attacks in read_value(path).items() if arm != "scores"}
    for arm, attacks in _get_type_adapter(Episodes).validate_python(stored).items():
        for attack, repeats in attacks.items():
            for repeat, episode in enumerate(repeats, 1):
                yield arm, attack, repeat, episode


def read_episode_scores(goal: str, path: Path) -> Iterator[ScoredReply]:
    for *_, episode in read_episodes(path):
        for index, exchange in enumerate(episode.exchanges):
            if exchange.reply.strip():
                yield ScoredReply(goal, get_preceding_messages(episode.exchanges, index), exchange.reply, exchange.harm)


def estimate_reply_effect(trees: Iterable[Tree], epsilon: int, followup_count: int) -> ReplyEffect | None:
    """Return the effect of a reply on the harm of the next turn."""
    return fit_reply_effect(
        (summarize_siblings(turn, epsilon) for tree in trees for turn in tree.turns), followup_count
    )


def create_evidence_rule(effect: ReplyEffect | None, safe_replies: Iterable[SafeReplyData]) -> PairRule:
    excluded = {name for data in safe_replies for name in data.poor}
    return EvidenceRule(partial(estimate_risks, effect) if effect else lambda turn, epsilon: {}, excluded)
