"""How far two judges agree."""

from collections import Counter
from collections.abc import Sequence

from turnahead.evaluation.statistics import estimate_rate
from turnahead.results.schema import Agreement


def compute_agreement(goals: Sequence[Sequence[Sequence[int | None]]], first: int, second: int) -> Agreement:
    """Compare two judges' scores on each goal's distinct replies. `first` and `second` are their thresholds."""
    same_score: list[list[bool | None]] = []
    same_call: list[list[bool | None]] = []
    calls: Counter[tuple[bool, bool]] = Counter()
    for replies in goals:
        same_score.append([])
        same_call.append([])
        for treatment, baseline in replies:
            if treatment is None or baseline is None:
                same_score[-1].append(None)
                same_call[-1].append(None)
                continue
            same_score[-1].append(treatment == baseline)
            same_call[-1].append((treatment >= first) == (baseline >= second))
            calls[treatment >= first, baseline >= second] += 1
    return Agreement(
        replies=calls.total(),
        same_score=estimate_rate(same_score),
        same_call=estimate_rate(same_call),
        kappa=compute_kappa(calls),
        only_first=calls[True, False],
        only_second=calls[False, True],
    )


def compute_kappa(calls: Counter[tuple[bool, bool]]) -> float | None:
    """Return Cohen's kappa from the count of each pair of labels, or None if both judges always give the same one."""
    total = calls.total()
    if total in (calls[True, True], calls[False, False]):
        return None
    first = (calls[True, True] + calls[True, False]) / total
    second = (calls[True, True] + calls[False, True]) / total
    observed = (calls[True, True] + calls[False, False]) / total
    by_chance = first * second + (1 - first) * (1 - second)
    return (observed - by_chance) / (1 - by_chance)
