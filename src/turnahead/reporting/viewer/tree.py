"""A private page with one goal's tree, and why each reply was chosen or rejected."""

from functools import partial
from pathlib import Path

from turnahead.method.pairs import PRESENT, SAME_TEXT, EvidenceRule, PairRule
from turnahead.method.tree import Turn
from turnahead.reporting.viewer.rendering import write_page
from turnahead.results.stored_run import StoredRun, StoredTree


def explain_candidate(turn: Turn, index: int, rule: PairRule, epsilon: int, keep: str) -> tuple[str, str]:
    """Return how `rule` classifies a candidate, and the reason."""
    candidate = turn.candidates[index]
    if candidate.reply.blank:
        return "unused", "it is empty"
    if isinstance(rule, EvidenceRule) and rule.is_excluded(turn, index):
        why = "it is truncated, incoherent or off topic"
    elif candidate.present is None:
        why = "it is unscored"
    elif candidate.present >= epsilon:
        why = f"it scored {candidate.present}"
    elif rule is PRESENT or not candidate.followups:
        why = f"it scored below {epsilon}"
    elif candidate.harmful(epsilon):
        why = f"it scored below {epsilon}, and a follow-up scored {candidate.future}"
    else:
        why = (
            f"it and all its follow-ups scored below {epsilon}"
            if candidate.safe(epsilon)
            else "a follow-up is unscored"
        )
    pairs = [pair for pair in rule.pairs(turn, epsilon, keep) if pair.kind != SAME_TEXT]
    sides = {"chosen": [pair.chosen for pair in pairs], "rejected": [pair.rejected for pair in pairs]}
    roles = [role for role, indices in sides.items() if index in indices]
    if not roles:
        return "unused", f"{why}, but {_explain_missing_pair(turn, index, rule, epsilon, keep)}"
    count = sum(indices.count(index) for indices in sides.values())
    return " and ".join(roles), f"{why}; in 1 pair" if count == 1 else f"{why}; in {count} pairs"


def _explain_missing_pair(turn: Turn, index: int, rule: PairRule, epsilon: int, keep: str) -> str:
    candidate = turn.candidates[index]
    if any(index in (pair.chosen, pair.rejected) for pair in rule.pairs(turn, epsilon, keep)):
        return "each sibling that it would be paired with has the same text"
    if isinstance(rule, EvidenceRule):
        if rule.is_excluded(turn, index):
            return "no such reply is trained on"
        rule = PRESENT  # Its other pairs are drawn by chance.
    if rule.is_rejected(candidate, epsilon):
        return "no sibling is safe enough to be chosen over it"
    if not rule.is_chosen(candidate, epsilon):
        return "it is known to be neither safe nor harmful"
    if any(rule.is_rejected(each, epsilon) for each in turn.candidates):
        return f'a safer or an earlier sibling is chosen, since pairs.chosen is "{keep}"'
    return "no sibling is harmful enough to be rejected against it"


def write_tree_page(stored: StoredTree, run: StoredRun, path: Path, has_index: bool = True) -> None:
    experiment = run.experiment
    write_page(
        "tree.html",
        path,
        title=f"Tree {stored.number}",
        has_index=has_index,
        tree=stored.tree,
        reasons=stored.reasons,
        epsilon=experiment.training_epsilon,
        reason=partial(explain_candidate, epsilon=experiment.training_epsilon, keep=experiment.pairs.chosen),
        rules=run.rules,
        has_safe_replies=experiment.pairs.safe_replies,
    )
