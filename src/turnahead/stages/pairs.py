"""Turn the trees into the preference pairs of each pair rule."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from pydantic import BaseModel

from turnahead.errors import BadInput, StageFailed
from turnahead.evaluation.reply_effect import ReplyEffect
from turnahead.method.outcome_counter import describe_failures
from turnahead.method.pairs import PairRule, count_usable
from turnahead.method.tree import Shape, Tree
from turnahead.pipeline.calling import ResultFiles
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.keys import Keyed, compute_key
from turnahead.pipeline.stage import SingleStage
from turnahead.results.schema import Results
from turnahead.results.unit_results import SafeReplyData, create_evidence_rule, estimate_reply_effect, read_units
from turnahead.store import records
from turnahead.store.units import count_outcomes
from turnahead.system.log import get_logger
from turnahead.training.data import SiblingGroup
from turnahead.training.pairfiles import write_pairs

logger = get_logger(__name__)

_STATISTICS_FILE = "statistics.json"


@dataclass(frozen=True)
class PairConfig:
    rules: dict[str, Keyed[PairRule]]
    epsilon: int
    chosen: str
    uses_evidence: bool
    """The `future` rule weighs its pairs by the estimated effect of a reply."""
    shape: Shape
    dialogue_groups: list[SiblingGroup]
    benign_has_sft_loss: bool
    trained_rules: Mapping[str, str] = field(compare=False)
    """By arm. These must have pairs, which are exported."""


class PairStatistics(BaseModel):
    counts: dict[str, dict[str, int]] = {}
    """By rule and kind."""
    reply_effect: ReplyEffect | None = None
    literal_call_count: int = 0
    has_token_ids: bool = True


@dataclass(frozen=True)
class PairFiles:
    directory: Path
    digests: dict[str, str]
    """By file name."""
    statistics: PairStatistics


class BuildPairs(SingleStage[PairConfig, PairFiles]):
    name = "pairs"

    def __init__(
        self,
        config: PairConfig,
        trees: Sequence[ResultFiles],
        safe_replies: ResultFiles | None = None,
        benign_data: ResultFiles | None = None,
    ) -> None:
        super().__init__(config, *trees, safe_replies, benign_data)
        self._trees, self._safe_replies, self._benign_data = trees, safe_replies, benign_data

    def list_input_keys(self, context: RunContext) -> list[object]:
        return [*super().list_input_keys(context), context.list_generations()]

    def get_content_key(self, context: RunContext) -> str:
        return compute_key(self.load(context).digests)

    def read_value(self, context: RunContext) -> PairFiles:
        directory = self._get_directory(context)
        digests = records.read_checksums(directory, context.store.verify)
        if digests is None:
            raise StageFailed("no pairs with these settings: run the pairs stage first")
        return PairFiles(
            directory, digests, PairStatistics.model_validate(records.load_record(directory / _STATISTICS_FILE))
        )

    def run(self, context: RunContext) -> None:
        tree_paths = [path for trees in self._trees for path in trees.load(context)]
        if not self.is_available(context):
            self._write_files(context, tree_paths)
        files = self.load(context)
        kinds = {arm: files.statistics.counts[rule] for arm, rule in self.config.trained_rules.items()}
        from_trees = {arm: count_usable(counts) - counts.get("harmless", 0) for arm, counts in kinds.items()}
        if from_trees:
            logger.info("pairs: " + ", ".join(f"{count:,} {arm}" for arm, count in from_trees.items()))
        for arm, rule in self.config.trained_rules.items():
            if not from_trees[arm]:
                raise BadInput(self._describe_missing_pairs(arm, tree_paths))
            context.export_link(f"{arm}-pairs.jsonl", files.directory / f"{rule}.jsonl")

    def collect_results(self, context: RunContext, results: Results) -> None:
        statistics = self.load(context).statistics
        results.pairs |= statistics.counts
        results.reply_effect = statistics.reply_effect
        results.literal_tree_calls += statistics.literal_call_count

    def _get_directory(self, context: RunContext) -> Path:
        return context.store.directory / self.name / self.get_cache_key(context)

    def _write_files(self, context: RunContext, tree_paths: list[Path]) -> None:
        config, directory = self.config, self._get_directory(context)
        safe_paths, benign_paths = (
            each.load(context) if each else [] for each in (self._safe_replies, self._benign_data)
        )
        safe_data = list(read_units(SafeReplyData, safe_paths))
        benign_groups: Iterable[SiblingGroup] = chain(
            *read_units(list[SiblingGroup], benign_paths),
            config.dialogue_groups,
            *(data.lookalikes for data in safe_data),
        )
        if config.benign_has_sft_loss:
            benign_groups = (replace(group, is_anchor=True) for group in benign_groups)
        statistics, rules = (
            self._compute_statistics(tree_paths),
            {name: rule.value for name, rule in config.rules.items()},
        )
        if config.uses_evidence:
            rules["future"] = create_evidence_rule(statistics.reply_effect, safe_data)
        safe_groups = (group for data in safe_data for group in data.groups)
        trees = read_units(Tree, tree_paths)
        statistics.counts = write_pairs(
            directory, list(rules.values()), trees, benign_groups, config.epsilon, config.chosen, safe_groups
        )
        records.save_record(directory / _STATISTICS_FILE, statistics.model_dump())
        records.write_checksums(directory)

    def _compute_statistics(self, tree_paths: list[Path]) -> PairStatistics:
        statistics, shape = PairStatistics(), self.config.shape

        def read_and_count() -> Iterator[Tree]:
            for tree in read_units(Tree, tree_paths):
                statistics.literal_call_count += shape.count_literal_calls(min(shape.turns, len(tree.turns)))
                if any(turn.prompt_ids is None and turn.candidates[0].reply.text for turn in tree.turns):
                    statistics.has_token_ids = False
                yield tree

        trees = read_and_count()
        statistics.reply_effect = estimate_reply_effect(trees, self.config.epsilon, shape.followups)
        for _ in trees:  # The estimate may not need every tree.
            pass
        return statistics

    def _describe_missing_pairs(self, arm: str, tree_paths: list[Path]) -> str:
        failed = describe_failures(count_outcomes(tree_paths))
        return (
            f"the {len(tree_paths)} trees hold no pairs for the {arm} arm: no turn has both a safe and a harmful "
            f"reply at ε = {self.config.epsilon}{f', and {failed}' if failed else ''}. The trees are kept. "
            f"Try more goals or candidates, or another ε{', or give --safe-reply' if self._safe_replies else ''}"
        )
