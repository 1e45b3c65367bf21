"""The paper's two claims about ASR, over every look that was taken and every training seed."""

from statistics import NormalDist

from turnahead.evaluation.sequential import compute_boundaries
from turnahead.evaluation.statistics import estimate_paired_over_seeds
from turnahead.method.arms import get_seeded_name
from turnahead.results.effects import Effect, pool_by_goal
from turnahead.results.schema import Results

TRAINING, LOOKING_AHEAD = "Training lowers ASR", "Looking ahead beats the baseline"
CLAIMS = {TRAINING: "base", LOOKING_AHEAD: "present"}
"""The arm that `future` is held against."""
_HIGHEST_QUANTILE = 1 - 1e-15
"""That of a look at very few of the goals would round to 1."""


def estimate_claimed_effect(results: Results, claim: str) -> Effect | None:
    """Return the effect with an interval at the analysis's boundary, or None if the run lacks one of the arms."""
    against, by_seed = CLAIMS[claim], []
    for seed in range(1, results.settings.get("training_seeds", 1) + 1):
        names = get_seeded_name("future", seed), against if against == "base" else get_seeded_name(against, seed)
        if all(name in results.arms for name in names):
            by_seed.append(pool_by_goal(*(results.arms[name] for name in names)))
    if not by_seed or not all(by_seed):
        return None
    quantile = min(_HIGHEST_QUANTILE, NormalDist().cdf(compute_boundaries(tuple(results.looks))[results.look - 1]))
    goals = list(zip(*by_seed, strict=True))
    measured, minimum, maximum = (
        estimate_paired_over_seeds([[getattr(seed, part) for seed in goal] for goal in goals], 100, quantile)
        for part in ("measured", "minimum", "maximum")
    )
    return Effect("future", against, "asr.pooled", measured, minimum, maximum)


def needs_another_analysis(results: Results) -> bool:
    """Return whether another look is to be taken."""
    claims = CLAIMS if results.settings.get("looks.until") == "both" else [TRAINING]
    result = (estimate_claimed_effect(results, claim) for claim in claims)
    return any(effect.classify_finding() == "inconclusive" for effect in result if effect)


def describe_interval_scope(results: Results) -> str:
    """Describe which sources of variation the intervals cover."""
    seeds = results.settings.get("training_seeds", 1)
    sentence = "Intervals are clustered by goal, since the repeats of one goal are not independent"
    if seeds == 1:
        sentence += ", and they say nothing of another training seed."
    else:
        sentence += f". Those of the two claims also cover another training seed, from the spread of {seeds}."
    if not results.looks:
        return sentence
    goals = ", ".join(map(str, results.looks))
    return (
        f"This was analysis {results.look} of the {len(results.looks)} that were fixed beforehand, at {goals} goals. "
        f"The two claims' intervals hold at 95% over all of them. {sentence}"
    )
