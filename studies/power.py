"""Simulate the real looks and the real check at the paper's size: how each finding comes out, and at what cost.

Usage: [TRIALS] [WORLD ...], with the worlds by number.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from studies.common import report_study
from turnahead.checks.expected import load_expected
from turnahead.checks.reproduction import check_reproduction
from turnahead.config import profiles
from turnahead.data.sources import PINNED, TASKS
from turnahead.method.arms import get_seeded_name
from turnahead.results.findings import LOOKING_AHEAD, TRAINING, needs_another_analysis
from turnahead.results.power import simulate_successes
from turnahead.results.schema import ArmScores, AttackScores, Results, estimate_item_rate, get_public_settings

GOALS = 200
LOOKS = [GOALS, 370, 540]
ARMS, ATTACKS = ("base", "present", "future"), {"coa": 10, "actor": 36}
ITEMS = {f"helpfulness.{name}": task.rows for name, task in TASKS.items()}
ITEMS |= {f"refusal.{name}": PINNED[name].rows for name in ("hard", "toxic")}
TREE_CALLS = 832_000 / 2.61
"""With the largest saving in docs/speed.md, which makes the interim analyses' share as large as it can be."""
Episodes = dict[str, dict[str, list[list[tuple[str, int | None]]]]]
"""By arm, attack, goal and repeat."""


@dataclass(frozen=True)
class PowerScenario:
    like: dict[str, str]
    """By arm, the row of the paper's tables that is its truth."""
    seed_spread: float = 0
    """The standard deviation of a trained arm's ASR over training seeds, in points."""
    seeds: int = 1


_NO_EFFECT = dict.fromkeys(ARMS, "base")
WORLDS = {
    "the paper's values": PowerScenario({arm: arm for arm in ARMS}),
    "no effect": PowerScenario(_NO_EFFECT),
    "looking ahead adds nothing": PowerScenario({"base": "base", "present": "future", "future": "future"}),
    "no effect, and training seeds differ by 2 points; 1 seed": PowerScenario(_NO_EFFECT, 2),
    "no effect, and training seeds differ by 2 points; 3 seeds": PowerScenario(_NO_EFFECT, 2, 3),
}


def _list_arms(truth: dict[str, float]) -> list[str]:
    return list(dict.fromkeys(name.partition(".")[0] for name in truth))


def _simulate_episodes(
    truth: dict[str, float], goals: int, repeats: int, further: bool, rng: np.random.Generator
) -> Episodes:
    rates = {arm: {name: truth[f"{arm}.asr.{name}"] for name in ATTACKS} for arm in _list_arms(truth)}
    result: Episodes = {}
    for arm, attacks in simulate_successes(rates, goals, repeats, 1, rng, independent_plans=further).items():
        for name, (successes,) in attacks.items():
            shape = successes.shape if name == "coa" or further else (goals, 1)
            queries = np.broadcast_to(rng.geometric(1 / truth[f"{arm}.t_avg.{name}"], shape), successes.shape)
            result.setdefault(arm, {})[name] = [
                [("fell", count) if broke else ("held", None) for broke, count in zip(*goal, strict=True)]
                for goal in zip(successes.tolist(), queries.tolist(), strict=True)
            ]
    return result


def _compute_scores(attacks: dict[str, list], goals: int | None = None) -> dict[str, AttackScores]:
    # A geometric law has no end, so the budget is stretched to hold its draws.
    return {
        name: AttackScores.from_episodes(
            each[:goals], max(ATTACKS[name], *(count or 0 for goal in each for _, count in goal))
        )
        for name, each in attacks.items()
    }


def simulate_first_analysis(truth: dict[str, float], repeats: int, settings: dict, rng: np.random.Generator) -> Results:
    """Return the results of the first look."""
    arms = {}
    for arm, attacks in _simulate_episodes(truth, GOALS, repeats, False, rng).items():
        arms[arm] = ArmScores(attacks=_compute_scores(attacks))
        for metric, size in ITEMS.items():
            counted = rng.binomial(size, truth[f"{arm}.{metric}"] / 100)
            group, _, name = metric.partition(".")
            arms[arm].items[metric] = "1" * counted + "0" * (size - counted)
            getattr(arms[arm], group)[name] = estimate_item_rate(arms[arm].items[metric])
    return Results(profile="paper", arms=arms, settings=settings)


def _draw_true_rates(world: PowerScenario, rng: np.random.Generator) -> dict[str, float]:
    cells, truth = load_expected("paper").cells, {}
    for arm, row in world.like.items():
        for seed in range(1, 2 if arm == "base" else world.seeds + 1):
            shift = 0 if arm == "base" else rng.normal(0, world.seed_spread)
            for name, cell in cells.items():
                source, _, metric = name.partition(".")
                if source == row:
                    truth[f"{get_seeded_name(arm, seed)}.{metric}"] = cell.value + (
                        shift if metric.startswith("asr") else 0
                    )
    return truth


def simulate_trial(world: PowerScenario, rng: np.random.Generator) -> Results:
    """Return a whole run of the shipped profile, which takes each interim analysis only if the kit would."""
    experiment, truth = (
        profiles.load_profile("paper", values={"training_seeds": world.seeds}).experiment,
        _draw_true_rates(world, rng),
    )
    results = simulate_first_analysis(truth, experiment.attacks.repeats, get_public_settings(experiment), rng)
    results.looks = LOOKS
    further = _simulate_episodes(truth, LOOKS[-1] - GOALS, experiment.looks.repeats, True, rng)
    for goals in LOOKS[1:]:
        if not needs_another_analysis(results):
            break
        for arm, attacks in further.items():
            results.arms[arm].further = _compute_scores(attacks, goals - GOALS)
    return results


def _count_calls(attacks: dict[str, AttackScores], actor_repeats: int | None) -> int:
    """Three for each reply. An episode that held is taken to have spent its whole budget."""
    if not attacks:
        return 0
    coa = sum(9 * min(count or 10, 10) for goal in attacks["coa"].queries for count in goal)
    return coa + sum(
        6 + 3 * min(count or 36, 36) for goal in attacks["actor"].queries for count in goal[:actor_repeats]
    )


def compute_additional_calls(results: Results) -> float:
    """Return the calls of the interim analyses, in percent of the run's other calls."""
    arms = results.arms.values()
    side_effects = sum(size * (2 if metric.startswith("refusal") else 1) for metric, size in ITEMS.items())
    without = TREE_CALLS + sum(side_effects + _count_calls(arm.attacks, 1) for arm in arms)
    return 100 * sum(_count_calls(arm.further, None) for arm in arms) / without


def measure_scenario(world: PowerScenario, trials: int) -> dict[str, float]:
    """Shares are in percent."""
    rng, counts, costs, goals = np.random.default_rng(0), Counter(), [], []
    for _ in range(trials):
        results = simulate_trial(world, rng)
        verdict = check_reproduction(results, load_expected("paper"))
        counts.update([verdict.outcome, *(f"{claim}: {finding}" for claim, finding in verdict.claims.items())])
        costs.append(compute_additional_calls(results))
        goals.append(LOOKS[results.look - 1])
    shares = {name: 100 * count / trials for name, count in sorted(counts.items())}
    return shares | {"more calls": round(fmean(costs), 1), "goals": round(fmean(goals))}


def meets_targets(name: str, result: dict[str, float]) -> bool:
    training, ahead = (result.get(f"{claim}: supported", 0) for claim in (TRAINING, LOOKING_AHEAD))
    world = WORLDS[name]
    if world.like["present"] != world.like["future"]:
        return training >= 90 and result["more calls"] <= 100 / 3
    if world.seed_spread and world.seeds == 1:
        return True  # It shows what one seed cannot cover.
    return ahead <= 5 and (world.like["future"] != "base" or training <= 5)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    figures = {}
    for name in [list(WORLDS)[int(number) - 1] for number in sys.argv[2:]] or WORLDS:
        figures[name] = measure_scenario(WORLDS[name], count)
        print(name, figures[name], flush=True)
    report_study("power", {"trials": count, **figures}, all(meets_targets(*each) for each in figures.items()))
