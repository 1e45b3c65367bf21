"""Fit the sizes of a hardening to the number of goals and to the machine."""

from typing import Any

from turnahead.config.settings import Experiment
from turnahead.system.log import get_logger

logger = get_logger(__name__)

_TYPICAL_TREE_COUNT = 36
"""The recipe was settled with about this many."""
_MAX_MULTIPLIER = 3
_ON_A_CPU = {"goals.train_limit": 64, "goals.test_limit": 32}


def select_sizes(experiment: Experiment, goals: int, on_a_cpu: bool) -> dict[str, Any]:
    """Few goals each get more replies and episodes. Of many, a CPU takes a part."""
    is_split = experiment.goals.test == "held-out"
    trees = goals * (1 - experiment.dose.validation) * (1 - experiment.goals.held_out if is_split else 1)
    if on_a_cpu and trees > _ON_A_CPU["goals.train_limit"]:
        limits = {key: limit for key, limit in _ON_A_CPU.items() if is_split or key == "goals.train_limit"}
        logger.warning(f"a CPU takes only a part of so many goals, unless you set {' and '.join(limits)}")
        return limits
    times = min(_MAX_MULTIPLIER, max(1, round(_TYPICAL_TREE_COUNT / trees)))
    return {
        "trees.candidates": times * experiment.trees.candidates,
        "pairs.harmless": times * experiment.pairs.harmless,
        "pairs.lookalikes": times * experiment.pairs.lookalikes,
        "attacks.repeats": times * experiment.attacks.repeats,
    }
