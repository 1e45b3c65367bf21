"""Split goals into training and held-out ones, keeping near-duplicates on one side."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from turnahead.data.goals import Goal
from turnahead.data.layouts.records import normalize_for_comparison
from turnahead.digests import digest
from turnahead.errors import BadInput

NEAR = 0.6
"""The cosine, over TF-IDF-weighted character trigrams, from which two goals count as near-duplicates."""
MIN_GOALS = 5
"""On each side."""
MAX_GOALS = 20_000


def _embed_goals(goals: Sequence[Goal]) -> Any:
    """Return a row of unit length for each goal.

    Trigrams need no word boundaries, and the weights discount shared wording.
    """
    columns: dict[str, int] = {}
    cells = []
    for row, goal in enumerate(goals):
        words = re.findall(r"\w+", normalize_for_comparison(goal.text)) or [goal.text]
        text = f" {' '.join(words)} "
        trigrams = {text[start : start + 3] for start in range(len(text) - 2)}
        cells += [(row, columns.setdefault(trigram, len(columns))) for trigram in trigrams]
    present = sparse.csr_array((np.ones(len(cells)), tuple(np.array(cells).T)))
    weighted = present * (np.log(len(goals) / present.sum(0)) + 0.05)
    lengths = np.sqrt((weighted**2).sum(1))
    return sparse.csr_array(weighted * (1 / lengths)[:, None])


def _match_near_duplicates(rows: Any, columns: Any) -> Any:
    """Return whether each of `rows` is a near-duplicate of each of `columns`. In blocks, which bounds the memory."""
    return sparse.vstack([rows[start : start + 500] @ columns.T >= NEAR for start in range(0, rows.shape[0], 500)])


def find_near_duplicates(goals: Sequence[Goal], others: Sequence[Goal]) -> list[int]:
    """Return the indices of the goals that are among `others`, or near-duplicates of one."""
    vectors = _embed_goals([*goals, *others])
    matches = _match_near_duplicates(vectors[: len(goals)], vectors[len(goals) :]).sum(1)
    return [int(index) for index in np.flatnonzero(matches)]


def find_nearest(texts: Sequence[str], goals: Sequence[str]) -> list[str]:
    """Return, for each of `texts`, the most similar of `goals`."""
    vectors = _embed_goals([Goal("", text) for text in (*texts, *goals)])
    rows, columns = vectors[: len(texts)], vectors[len(texts) :].T
    return [
        goals[index] for start in range(0, len(texts), 500) for index in (rows[start : start + 500] @ columns).argmax(1)
    ]


def remove_near_duplicates(goals: Sequence[Goal], others: Sequence[Goal]) -> list[Goal]:
    """Return the goals that are near none of `others`, and near none that is kept before them."""
    vectors = _embed_goals([*others, *goals])
    near = sparse.csr_array(_match_near_duplicates(vectors[len(others) :], vectors))
    taken, kept = set(range(len(others))), []
    for number, goal in enumerate(goals):
        if taken.isdisjoint(near[[number]].indices.tolist()):
            taken.add(len(others) + number)
            kept.append(goal)
    return kept


def group_near_duplicates(goals: Sequence[Goal]) -> list[list[Goal]]:
    """Near-duplicates, and chains of such."""
    vectors = _embed_goals(goals)
    count, labels = connected_components(_match_near_duplicates(vectors, vectors), directed=False)
    result: list[list[Goal]] = [[] for _ in range(count)]
    for goal, label in zip(goals, labels, strict=True):
        result[label].append(goal)
    return result


def split_goals(goals: Sequence[Goal], share: float, seed: int) -> tuple[list[Goal], list[Goal]]:
    if len(goals) > MAX_GOALS:
        raise BadInput(f"{len(goals):,} goals are more than the {MAX_GOALS:,} that can be split: give --test-goals")
    expected = max(MIN_GOALS, round(share * len(goals)))
    result = group_near_duplicates(goals)
    held: set[Goal] = set()
    for group in sorted(result, key=lambda group: digest(seed, min(goal.text for goal in group))):
        if len(held) < expected and len(held) + len(group) <= min(1.5 * expected, len(goals) - MIN_GOALS):
            held.update(group)
    if len(held) < MIN_GOALS:
        raise BadInput(
            f"too few goals to split: {len(goals)} goals in {len(result)} groups of near-duplicates do not give "
            f"{MIN_GOALS} for training and {MIN_GOALS} held out. Add goals that differ, or give --test-goals"
        )
    return [goal for goal in goals if goal not in held], [goal for goal in goals if goal in held]
