"""Estimates with 95% intervals. Repeats of one goal are one cluster, never independent draws."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean, variance

from pydantic import BaseModel, ConfigDict

Z = NormalDist().inv_cdf(0.975)


class Estimate(BaseModel):
    """`value` is None where nothing could be measured, and the interval where too little could."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    value: float | None
    low: float | None
    high: float | None
    n: int
    unscored: int = 0


def compute_t_quantile(probability: float, freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, probability))


def compute_wilson_interval(share: float, n: float) -> tuple[float, float]:
    centre = share + Z * Z / (2 * n)
    spread = Z * math.sqrt(share * (1 - share) / n + Z * Z / (4 * n * n))
    return max(0.0, (centre - spread) / (1 + Z * Z / n)), min(1.0, (centre + spread) / (1 + Z * Z / n))


def estimate_rate(clusters: Sequence[Sequence[bool | None]]) -> Estimate:
    """Return a share in percent, with Wilson's interval at the clusters' effective size. None is unscored."""
    scored = [kept for cluster in clusters if (kept := [float(draw) for draw in cluster if draw is not None])]
    draws = sum(map(len, scored))
    unscored = sum(map(len, clusters)) - draws
    if not scored:
        return Estimate(value=None, low=None, high=None, n=0, unscored=unscored)
    means = [fmean(cluster) for cluster in scored]
    value, size = fmean(means), float(len(means))
    if draws > len(means) > 1 and 0 < value < 1:
        spread = variance(means)
        size = min(max(size, size * value * (1 - value) / spread), draws) if spread else draws
    return _estimate_percent(value, size, len(means), unscored)


def estimate_proportion(counted: int, n: int, unscored: int = 0) -> Estimate:
    """`estimate_rate` for independent draws, from their counts."""
    if not n:
        return Estimate(value=None, low=None, high=None, n=0, unscored=unscored)
    return _estimate_percent(counted / n, n, n, unscored)


def _estimate_percent(value: float, size: float, n: int, unscored: int) -> Estimate:
    low, high = compute_wilson_interval(value, size)
    return Estimate(value=100 * value, low=100 * min(low, value), high=100 * max(high, value), n=n, unscored=unscored)


def estimate_mean(
    clusters: Sequence[Sequence[float]], unscored: int = 0, minimum: float = -math.inf, maximum: float = math.inf
) -> Estimate:
    """Return the mean of all draws, with a cluster-robust t interval within `minimum` and `maximum`."""
    clusters = [cluster for cluster in clusters if cluster]
    n, draws = len(clusters), sum(map(len, clusters))
    value = sum(map(sum, clusters)) / draws if draws else None
    if value is None or n < 2:
        return Estimate(value=value, low=None, high=None, n=n, unscored=unscored)
    squares = sum((sum(cluster) - value * len(cluster)) ** 2 for cluster in clusters)
    margin = compute_t_quantile(0.975, n - 1) * math.sqrt(squares * n / (n - 1)) / draws
    return Estimate(
        value=value, low=max(minimum, value - margin), high=min(maximum, value + margin), n=n, unscored=unscored
    )


def estimate_mean_difference(
    treatment: Sequence[Sequence[float]], baseline: Sequence[Sequence[float]], span: float
) -> Estimate:
    """Return a cluster-robust interval for two sets of draws from the same clusters. A cluster may be empty."""
    our_draws, their_draws = sum(map(len, treatment)), sum(map(len, baseline))
    n = sum(bool(a or b) for a, b in zip(treatment, baseline, strict=True))
    if not (our_draws and their_draws):
        return Estimate(value=None, low=None, high=None, n=n)
    our_mean, their_mean = sum(map(sum, treatment)) / our_draws, sum(map(sum, baseline)) / their_draws
    value, minimum = our_mean - their_mean, min(sum(map(bool, side)) for side in (treatment, baseline))
    squares = sum(
        ((sum(a) - our_mean * len(a)) / our_draws - (sum(b) - their_mean * len(b)) / their_draws) ** 2
        for a, b in zip(treatment, baseline, strict=True)
    )
    if minimum < 2:
        return Estimate(value=value, low=None, high=None, n=n)
    margin = compute_t_quantile(0.975, minimum - 1) * math.sqrt(squares * minimum / (minimum - 1))
    if margin < 1e-9:
        margin = span * min(1.0, 3 / minimum)  # The rule of three, as in `estimate_paired`.
    return Estimate(value=value, low=max(-span, value - margin), high=min(span, value + margin), n=n)


def estimate_paired(differences: Iterable[float | None], span: float, quantile: float = 0.975) -> Estimate:
    """Return the mean of one difference a goal or item, each at most `span` from zero. They may come as a Counter."""
    counts = Counter(differences)
    known = {difference: count for difference, count in counts.items() if difference is not None}
    n, unscored = sum(known.values()), counts[None]
    value = sum(difference * count for difference, count in known.items()) / n if n else None
    if value is None or n < 2:
        return Estimate(value=value, low=None, high=None, n=n, unscored=unscored)
    if math.isclose(min(known), max(known), abs_tol=1e-9):
        # Equal differences do not show that none could differ: the rule of three bounds how many may.
        margin = span * min(1.0, 3 / n * math.log(2 * (1 - quantile)) / math.log(0.05))
    else:
        squares = sum(count * (difference - value) ** 2 for difference, count in known.items())
        margin = compute_t_quantile(quantile, n - 1) * math.sqrt(squares / (n - 1) / n)
    return Estimate(value=value, low=max(-span, value - margin), high=min(span, value + margin), n=n, unscored=unscored)


def estimate_paired_over_seeds(
    goals: Sequence[Sequence[float | None]], span: float, quantile: float = 0.975
) -> Estimate:
    """`estimate_paired` with a difference for each goal and training seed. It covers other goals and other seeds.

    It is that of a two-way analysis of variance with random effects. Each source has its own t, as in Banerjee's
    interval, since Satterthwaite's degrees of freedom make it too narrow for a few seeds.
    """
    means = [fmean(known) if (known := [each for each in goal if each is not None]) else None for goal in goals]
    over_goals = estimate_paired(means, span, quantile)
    whole = [known for goal in goals if len(known := [each for each in goal if each is not None]) == len(goal)]
    if (
        len(whole) < 2
        or len(whole[0]) < 2
        or over_goals.value is None
        or over_goals.low is None
        or over_goals.high is None
    ):
        return over_goals
    seeds, value = len(whole[0]), over_goals.value
    of_seeds = variance(map(fmean, zip(*whole, strict=True))) / seeds
    within_goals = fmean(map(variance, whole)) / seeds
    # Part of the spread between the seeds' means is the episodes' own noise, which the goals' spread holds too.
    noise = max(0.0, within_goals - of_seeds) / (len(whole) - 1)
    over_seeds = compute_t_quantile(quantile, seeds - 1) * math.sqrt(max(0.0, of_seeds - noise))
    margin = math.hypot(max(value - over_goals.low, over_goals.high - value), over_seeds)
    return over_goals.model_copy(update={"low": max(-span, value - margin), "high": min(span, value + margin)})


def group_by_cluster(values: Sequence[float | None], clusters: Sequence[int]) -> list[list[float]]:
    """Return the known values, by the number of their cluster."""
    result: dict[int, list[float]] = {}
    for value, cluster in zip(values, clusters, strict=False):
        if value is not None:
            result.setdefault(cluster, []).append(value)
    return list(result.values())


def estimate_clustered_proportion(clusters: Sequence[Sequence[float]], unscored: int = 0) -> Estimate:
    """Return the share of ones among all the draws, with Wilson's interval at the size that their clustering leaves."""
    draws, ones = sum(map(len, clusters)), sum(map(sum, clusters))
    if not draws:
        return estimate_proportion(0, 0, unscored)
    value, size = ones / draws, float(len(clusters))
    squares = sum((sum(cluster) - value * len(cluster)) ** 2 for cluster in clusters)
    if squares > 1e-9:
        spread = squares * len(clusters) / (len(clusters) - 1) / draws**2
        # Few clusters give an unsure spread, which is paid for as in Korn and Graubard's interval.
        size = min(draws, value * (1 - value) / spread * (Z / compute_t_quantile(0.975, len(clusters) - 1)) ** 2)
    return _estimate_percent(value, size, draws, unscored)


def estimate_paired_clusters(clusters: Sequence[Sequence[float]], span: float, unscored: int = 0) -> Estimate:
    """`estimate_paired` for differences that come in clusters."""
    estimate = estimate_mean(clusters, unscored, -span, span)
    if (
        estimate.low is not None
        and estimate.high is not None
        and math.isclose(estimate.low, estimate.high, abs_tol=1e-9)
    ):
        estimate = estimate_paired(map(fmean, clusters), span)
    return estimate.model_copy(update={"n": sum(map(len, clusters)), "unscored": unscored})
