"""A model of the paper's evaluation, for the power of the check. Its assumptions are in docs/verdict.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np
from numpy.typing import NDArray

from turnahead.evaluation.sequential import compute_boundaries
from turnahead.evaluation.statistics import Z

_MAX_GOALS = 100_000
GOAL = 0.5
"""The share of the variance in an episode's liability that is the goal's own, in every arm and attack."""
GOAL_BY_ARM = 0.1
"""The share that belongs to the goal in one arm: training helps on some goals and hurts on others."""


def simulate_successes(
    asr: Mapping[str, Mapping[str, float]],
    goals: int,
    repeats: int,
    trials: int,
    rng: np.random.Generator,
    independent_plans: bool = False,
) -> dict[str, dict[str, NDArray[np.bool_]]]:
    """Return whether each episode falls, by trial, goal and repeat, given each arm's true ASR under each attack."""
    shape, rest = (trials, goals, 1), math.sqrt(1 - GOAL - GOAL_BY_ARM)
    goal = math.sqrt(GOAL) * rng.standard_normal(shape, np.float32)
    result: dict[str, dict[str, NDArray[np.bool_]]] = {}
    for arm, attacks in asr.items():
        goal_effect, result[arm] = goal + math.sqrt(GOAL_BY_ARM) * rng.standard_normal(shape, np.float32), {}
        for attack, percent in attacks.items():
            # In the published protocol ActorAttack runs at temperature 0, so its repeats add nothing.
            draws = repeats if attack == "coa" or independent_plans else 1
            noise = rng.standard_normal((trials, goals, draws), np.float32)
            successes = goal_effect + rest * noise < NormalDist().inv_cdf(min(max(percent, 0.1), 99.9) / 100)
            result[arm][attack] = np.broadcast_to(successes, (trials, goals, repeats))
    return result


@dataclass(frozen=True)
class Design:
    looks: list[int]
    """The number of goals up to each."""
    repeats: int
    further_repeats: int


@dataclass(frozen=True)
class PowerEstimate:
    power: float
    """The chance that the effect is supported at the design's last look."""
    additional_goal_count: int
    """Those beyond the first look that would make it nine in ten."""


def estimate_power(other: Mapping[str, float], treatment: Mapping[str, float], design: Design) -> PowerEstimate:
    """Return the power for the pooled effect, if these are the two arms' true rates."""
    effect, first = fmean(other[name] - treatment[name] for name in other) / 100, design.looks[0]
    variances = (
        _compute_variance(other, treatment, design.repeats, False),
        _compute_variance(other, treatment, design.further_repeats, True),
    )

    def compute_power(further: int) -> float:
        error = math.sqrt(first * variances[0] + further * variances[1]) / (first + further)
        return NormalDist().cdf(effect / error - (compute_boundaries(tuple(design.looks))[-1] if further else Z))

    needed = next((further for further in range(0, _MAX_GOALS, 10) if compute_power(further) >= 0.9), _MAX_GOALS)
    return PowerEstimate(compute_power(design.looks[-1] - first), needed)


def _compute_variance(
    other: Mapping[str, float], treatment: Mapping[str, float], repeats: int, independent_plans: bool
) -> float:
    """Return the variance of one goal's difference."""
    successes = simulate_successes(
        {"other": other, "ours": treatment}, 20_000, repeats, 1, np.random.default_rng(0), independent_plans
    )
    return max(
        1e-9,
        float(np.mean([successes["other"][name].mean(2) - successes["ours"][name].mean(2) for name in other], 0).var()),
    )
