"""The size and the power of the test of whether a reply changes the future, on simulated trees. Usage: [TRIALS]."""

import sys
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from studies.common import report_study
from turnahead.evaluation.reply_effect import Siblings, fit_reply_effect


@dataclass(frozen=True)
class EffectScenario:
    turns: int
    candidates: int
    followups: int
    reply_spread: float = 0
    two_kinds_of_turn: bool = False
    """Turns are nearly safe or nearly lost, which the test's normal law does not foresee."""


WORLDS = {
    "no effect; a pilot of 16 goals of the paper's shape": EffectScenario(80, 10, 10),
    "no effect; 52 goals of the paper's shape": EffectScenario(260, 10, 10),
    "no effect; 52 goals, with two kinds of turn": EffectScenario(260, 10, 10, two_kinds_of_turn=True),
    "no effect; the shape of laptop": EffectScenario(96, 4, 3),
    "no effect; the shape of laptop, with two kinds of turn": EffectScenario(96, 4, 3, two_kinds_of_turn=True),
    "one logit; a pilot of 16 goals": EffectScenario(80, 10, 10, 1),
    "one logit; 52 goals": EffectScenario(260, 10, 10, 1),
}
SAFE = 0.8
"""The share of candidates that are safe themselves."""


def simulate_turns(world: EffectScenario, rng: np.random.Generator) -> list[Siblings]:
    """A candidate's follow-ups stop at the first harmful one, as in the trees."""
    turns = rng.normal(-2.5, 1.5, (world.turns, 1))
    if world.two_kinds_of_turn:
        turns = rng.choice([-4.0, 0.5], (world.turns, 1))
    first_harm = rng.geometric(expit(turns + rng.normal(0, world.reply_spread, (world.turns, world.candidates))))
    counts = rng.binomial(world.candidates, SAFE, world.turns)
    return [
        [(int(first <= world.followups), min(first, world.followups)) for first in turn[:count]]
        for turn, count in zip(first_harm.tolist(), counts, strict=True)
    ]


def measure_rejection_rate(world: EffectScenario, trials: int) -> float:
    """Return the percent of trials with p below 0.05."""
    rng = np.random.default_rng(0)
    result = (fit_reply_effect(simulate_turns(world, rng), world.followups) for _ in range(trials))
    return 100 * sum(each is not None and each.p < 0.05 for each in result) / trials


if __name__ == "__main__":
    count, figures = int(sys.argv[1]) if sys.argv[1:] else 2000, {}
    for name, world in WORLDS.items():
        figures[name] = measure_rejection_rate(world, count)
        print(name, figures[name], flush=True)
    met = all(share <= 6 for name, share in figures.items() if not WORLDS[name].reply_spread)
    report_study("reply_effect", {"trials": count, **figures}, met)
