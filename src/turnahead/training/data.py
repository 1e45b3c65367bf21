"""Pairs as the trainer takes them, and the batches that it sees."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, groupby, islice

from turnahead.chat import Message, Reply
from turnahead.config.settings import Training

Index = tuple[int, int, int]
"""A pair: its group, and the chosen and the rejected reply within that."""


@dataclass(frozen=True)
class SiblingGroup:
    """Sibling replies to one history, and the pairs among them."""

    history: list[Message]
    prompt_ids: list[int] | None
    replies: list[Reply]
    pairs: list[tuple[int, int]]
    is_anchor: bool = False
    """Its chosen reply is known to be good, and is not merely better than the others."""


@dataclass(frozen=True)
class EncodedGroup:
    """A group in tokens."""

    prompt: list[int]
    replies: list[list[int]]
    pairs: list[tuple[int, int]]
    likelihood: float = 0.0
    """A weight of the chosen reply's token loss that this group has beyond the others."""


def count_steps(pairs: int, training: Training) -> int:
    """Return the steps that every arm takes, given the number of `future` pairs."""
    return min(training.max_steps, math.ceil(training.max_epochs * pairs / training.batch))


def create_batches(groups: Sequence[EncodedGroup], training: Training, steps: int, seed: int) -> list[list[Index]]:
    """Full batches cut from one epoch after another, so that no pair is dropped at an epoch's end."""

    def generate_epochs() -> Iterator[Index]:
        for epoch in count():
            rng = random.Random(f"{seed}/{epoch}")
            pairs = [[(number, *pair) for pair in group.pairs] for number, group in enumerate(groups)]
            # What is shuffled as a whole: each group's pairs, or each pair alone.
            runs = pairs if training.batching == "siblings" else [[pair] for siblings in pairs for pair in siblings]
            rng.shuffle(runs)
            for run in runs:
                yield from run

    stream = generate_epochs()
    return [list(islice(stream, training.batch)) for _ in range(steps)]


def count_tokens(groups: Sequence[EncodedGroup], pairs: Sequence[Index]) -> int:
    """Return the tokens of these pairs, counting each history and each reply once."""
    replies = {(group, reply) for group, *both in pairs for reply in both}
    history_tokens = sum(len(groups[group].prompt) for group in {group for group, _ in replies})
    return history_tokens + sum(len(groups[group].replies[reply]) for group, reply in replies)


def create_packs(groups: Sequence[EncodedGroup], pairs: Sequence[Index], budget: int) -> list[list[Index]]:
    """Return the pairs in packs of about `budget` tokens.

    Siblings stay together unless that takes over twice the budget.
    """
    result: list[list[Index]] = []
    for _, of_one_group in groupby(sorted(pairs), key=lambda pair: pair[0]):
        siblings = list(of_one_group)
        if count_tokens(groups, siblings) <= 2 * budget:
            parts, limit = [siblings], budget
        else:
            parts, limit = [[pair] for pair in siblings], 2 * budget
        for part in parts:
            if result and count_tokens(groups, result[-1] + part) <= limit:
                result[-1] += part
            else:
                result.append(part)
    return result
