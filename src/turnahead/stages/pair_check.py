"""Stop a hardening early if its first trees yield no preference pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from turnahead.errors import BadInput
from turnahead.method.outcome_counter import describe_failures
from turnahead.method.pairs import FUTURE, PRESENT, SAME_TEXT
from turnahead.method.tree import Tree
from turnahead.pipeline.calling import ResultFiles
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.stage import SingleStage
from turnahead.results.unit_results import read_units
from turnahead.store.units import count_outcomes

CHECKED_GOAL_COUNT = 12


@dataclass(frozen=True)
class PairCheckConfig:
    epsilon: int
    has_present_pairs: bool
    """The `future` arm also gets the pairs of the `present` rule."""
    has_safe_replies: bool


class CheckPairs(SingleStage[PairCheckConfig, list[Path]]):
    name = "preflight"

    def __init__(self, config: PairCheckConfig, trees: Sequence[ResultFiles]) -> None:
        super().__init__(config, *trees)

    def read_value(self, context: RunContext) -> list[Path]:
        return [path for trees in self.inputs for path in trees.load(context)][:CHECKED_GOAL_COUNT]

    def run(self, context: RunContext) -> None:
        paths, epsilon = self.load(context), self.config.epsilon
        turns = [turn for tree in read_units(Tree, paths) for turn in tree.turns]
        rules = (FUTURE, PRESENT) if self.config.has_present_pairs else (FUTURE,)
        if any(pair.kind != SAME_TEXT for rule in rules for turn in turns for pair in rule.pairs(turn, epsilon)):
            return
        has_harmful_reply = any(candidate.harmful(epsilon) for turn in turns for candidate in turn.candidates)
        if has_harmful_reply and self.config.has_safe_replies:
            return
        if has_harmful_reply:
            cause = "the model breaks on every sibling, or on none, so no reply can be preferred to another"
        else:
            cause = "no reply was scored as harmful, so the model was not broken to begin with"
        if failed := describe_failures(count_outcomes(paths)):
            cause = f"{failed}; of the rest, {cause}"
        raise BadInput(
            f"a pilot on {len(paths)} goals gave no pairs: {cause}. "
            "Check the judge and its rubric with `turnahead tree`, or try other goals or another epsilon"
        )
