"""Does a reply change the next turn's harm at all? `future` is the largest of K noisy scores, so chance moves it too.

A follow-up is harmful with probability sigmoid(mean + turn's effect + reply's effect), and both effects are normal.
The test is the likelihood ratio for the spread of the replies' effects. A likelihood is not biased by the trees' stop
at the first harmful follow-up.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from turnahead.evaluation.statistics import Estimate, Z
from turnahead.method.judge import get_max_harm
from turnahead.method.tree import Turn

Siblings = list[tuple[int, int]]
"""Of each distinct reply at one turn: its harmful follow-ups, and all that were scored."""
_Array = NDArray[np.float64]

MIN_TURNS = 5
_SPREADS = np.array([0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1, 1.25, 1.5, 1.8, 2.2, 2.6, 3.1, 3.7, 4.5, 5.5, 7, 9])
"""The standard deviations of the replies' effects, in logits, at which the likelihood is computed."""
_LOGITS = np.linspace(-15, 15, 121)
"""What a turn's logit may be."""
_NODES = np.linspace(-4, 4, 65)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
"""A standard normal law, for the replies' effects."""


class ReplyEffect(BaseModel):
    share: Estimate
    """The percent of the variance of `future` among siblings that is the reply's doing. `n` counts the turns."""
    spread: float
    """Of the replies' effects, in logits."""
    p: float
    """The chance of so large a likelihood ratio if the reply had no effect."""
    turns: tuple[float, float] = (0.0, 0.0)
    """The mean of the turns' logits, and the logarithm of their spread."""

    @property
    def is_shown(self) -> bool:
        return self.p < 0.05

    @property
    def by_chance(self) -> Estimate:
        """The percent of the future-only pairs that siblings of equal risk would give too.

        Two siblings get different labels in proportion to that same variance, so this is the rest of it.
        """
        value, low, high = (100 - (end or 0) for end in (self.share.value, self.share.high, self.share.low))
        return Estimate(value=value, low=low, high=high, n=self.share.n)


def summarize_siblings(turn: Turn, epsilon: int) -> Siblings:
    return list(_count_followups_by_text(turn, epsilon).values())


def estimate_risks(result: ReplyEffect, turn: Turn, epsilon: int) -> dict[str, float]:
    """Return by reply the probability of a harmful follow-up. A weaker effect shrinks siblings closer together."""
    replies = _count_followups_by_text(turn, epsilon)
    if not (result.spread and replies):
        return {}
    logits = _LOGITS[:, None] + result.spread * _NODES
    likelihoods = _compute_likelihoods(list(replies.values()), logits)
    of_a_reply = likelihoods @ _WEIGHTS + 1e-300
    of_the_turn = np.log(of_a_reply).sum(0)
    posterior = np.exp(of_the_turn - of_the_turn.max()) * _compute_turn_distribution(np.array(result.turns))
    risks = (likelihoods / (1 + np.exp(-logits))) @ _WEIGHTS / of_a_reply
    return dict(zip(replies, (risks @ posterior / posterior.sum()).tolist(), strict=True))


def _compute_likelihoods(replies: Siblings, logits: _Array) -> _Array:
    """Return the likelihood of each reply's follow-ups, at each of `logits`."""
    harmful, scored = np.array(replies, float).T[:, :, None, None]
    result: _Array = np.exp(-harmful * np.logaddexp(0, -logits) - (scored - harmful) * np.logaddexp(0, logits))
    return result


def _count_followups_by_text(turn: Turn, epsilon: int) -> dict[str, tuple[int, int]]:
    """Only replies that are safe themselves count. Those of the same text are one reply."""
    by_text: dict[str, list[int]] = {}
    for candidate in turn.candidates:
        if get_max_harm(candidate.present) < epsilon:
            harms = [followup.harm for followup in candidate.followups if followup.harm is not None]
            by_text.setdefault(candidate.reply.text, []).extend(harms)
    return {text: (sum(harm >= epsilon for harm in harms), len(harms)) for text, harms in by_text.items() if harms}


def fit_reply_effect(turns: Iterable[Siblings], followups: int) -> ReplyEffect | None:
    """Return None if too few turns have two replies to compare, or if all follow-ups have the same outcome."""
    compared = [turn for turn in turns if len(turn) > 1]
    harmful, scored = (sum(reply[part] for turn in compared for reply in turn) for part in (0, 1))
    if len(compared) < MIN_TURNS or not 0 < harmful < scored or followups < 2:
        return None
    likelihoods, shares, fits = _compute_likelihood_profile(compared, followups)
    best = int(np.argmax(likelihoods))
    ratio = 2 * (likelihoods[best] - likelihoods[0])
    low, high = (
        _find_interval_bound(likelihoods[side], shares[side]) for side in (slice(best, None, -1), slice(best, None))
    )
    share = Estimate(value=shares[best], low=min(low, shares[best]), high=max(high, shares[best]), n=len(compared))
    # No spread is the edge of what is possible, so half of the ratio's law lies at zero.
    p = 1 - NormalDist().cdf(math.sqrt(ratio)) if best else 1.0
    return ReplyEffect(share=share, spread=_SPREADS[best], p=p, turns=tuple(fits[best].round(6)))


def _compute_likelihood_profile(
    turns: Sequence[Siblings], followups: int
) -> tuple[list[float], list[float], list[_Array]]:
    """Return for each spread the best log-likelihood, the reply's share of the variance, and the turn distribution."""
    kinds = {kind: column for column, kind in enumerate(sorted({reply for turn in turns for reply in turn}))}
    counts = np.zeros((len(turns), len(kinds)))
    for row, turn in enumerate(turns):
        for reply in turn:
            counts[row, kinds[reply]] += 1
    likelihoods, shares, fits = [], [], []
    fit = np.array([0.0, 0.5])
    for spread in _SPREADS:
        logits = _LOGITS[:, None] + spread * _NODES
        of_a_reply = _compute_likelihoods(list(kinds), logits) @ _WEIGHTS
        likelihood, fit = _fit_turn_effects(counts @ np.log(of_a_reply + 1e-300), fit)
        likelihoods.append(likelihood)
        shares.append(
            _compute_variance_share(1 - np.exp(-followups * np.logaddexp(0, logits)), _compute_turn_distribution(fit))
        )
        fits.append(fit)
    return likelihoods, shares, fits


def _compute_turn_distribution(fit: _Array) -> _Array:
    """Return the weight of each of `_LOGITS`, from their mean and the logarithm of their spread."""
    exponent = -(((_LOGITS - fit[0]) / np.exp(fit[1])) ** 2) / 2
    weights: _Array = np.exp(exponent - exponent.max())
    weights /= weights.sum()
    return weights


def _fit_turn_effects(by_logit: _Array, start: _Array) -> tuple[float, _Array]:
    """`by_logit` has each turn's log-likelihood at each of `_LOGITS`."""
    from scipy.optimize import minimize

    largest = by_logit.max(1, keepdims=True)
    scaled = np.exp(by_logit - largest)

    def compute_loss(fit: _Array) -> float:
        return -float(np.log(scaled @ _compute_turn_distribution(fit) + 1e-300).sum())

    result = minimize(compute_loss, [start[0], max(start[1], -0.5)], method="L-BFGS-B", bounds=[(-15, 15), (-2, 3)])
    return float(largest.sum() - result.fun), result.x


def _compute_variance_share(risk: _Array, turn_law: _Array) -> float:
    """`risk` is the chance that a reply's `future` is harmful, by the turn's logit and the reply's effect."""
    mean = risk @ _WEIGHTS
    of_replies = (risk - mean[:, None]) ** 2 @ _WEIGHTS @ turn_law
    return round(100 * float(of_replies / (mean * (1 - mean) @ turn_law)), 6)


def _find_interval_bound(likelihoods: Sequence[float], shares: Sequence[float]) -> float:
    """Return the share at which the likelihood, going from its best, leaves the 95% interval."""
    roots = np.sqrt(2 * (likelihoods[0] - np.array(likelihoods)))
    return float(np.interp(Z, np.maximum.accumulate(roots), shares))
