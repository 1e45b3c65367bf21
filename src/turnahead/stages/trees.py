"""Build a tree of simulated conversations for each training goal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from turnahead.chat import Sampling
from turnahead.defenses import BASE, Arms, Defense
from turnahead.digests import Position
from turnahead.errors import BadInput, StageFailed
from turnahead.method.judge import ScoredReply
from turnahead.method.templates import Prompts
from turnahead.method.tree import Shape, Tree, TreeBuilder
from turnahead.models.backend import ServedAdapters
from turnahead.pipeline.calling import GoalStage, ResultFiles, Scenario
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.judges import HarmJudgeConfig, list_judge_roles
from turnahead.pipeline.stage import Artifact
from turnahead.pipeline.unit_context import UnitContext
from turnahead.results.unit_results import estimate_reply_effect, read_units
from turnahead.store.units import Unit
from turnahead.system.log import get_logger

logger = get_logger(__name__)

_SIGNIFICANCE_LEVEL = 0.001
"""For keeping the follow-ups. A false positive would double the calls."""


@dataclass(frozen=True)
class TreeConfig:
    seed: int
    shape: Shape
    attacker_sampling: Sampling
    attacker_prompts: Prompts
    defender_sampling: Sampling
    judge: HarmJudgeConfig
    epsilon: int = field(compare=False)
    """A tree holds scores, so it does not depend on the threshold."""


class MissingFirstTreesError(BadInput, StageFailed):
    """An input is missing, and repeating the same shard would not produce it."""

    status = BadInput.status


class FollowupDecision(Artifact[bool]):
    """Whether `trees` show that a reply affects the next turn. If not, follow-ups would only add noise."""

    def __init__(self, config: TreeConfig, trees: ResultFiles) -> None:
        super().__init__(trees)
        self._config, self._trees = config, trees

    def read_value(self, context: RunContext) -> bool:
        if not self._trees.is_available(context):
            raise MissingFirstTreesError(
                "the first trees decide the shape of the others: run the preflight stage before shards"
            )
        trees = read_units(Tree, self._trees.load(context))
        effect = estimate_reply_effect(trees, self._config.epsilon, self._config.shape.followups)
        if effect and effect.p < _SIGNIFICANCE_LEVEL:
            return True
        logger.info(
            "trees: the first trees show no effect of a reply on the next turn, so the others get no follow-ups"
        )
        return False


class BuildTrees(GoalStage[TreeConfig]):
    name = "trees"
    split = "train"
    typical_call_share = 0.75

    def __init__(
        self,
        config: TreeConfig,
        scenarios: Sequence[Scenario],
        defense: Defense = BASE,
        uses_followups: Artifact[bool] | None = None,
    ) -> None:
        self._defense, self._arms, self._uses_followups = defense, Arms([defense]), uses_followups
        super().__init__(config, scenarios, self._arms, uses_followups)

    @property
    def roles(self) -> tuple[str, ...]:
        return ("attacker", "defender", *list_judge_roles(self.config.judge.model))

    def get_max_replies(self, context: RunContext) -> int:
        shape = self.config.shape
        return max(shape.max_replies, shape.remove_followups().max_replies if self._uses_followups else 0)

    def get_max_calls(self, context: RunContext) -> int:
        return self.config.shape.count_literal_calls(self.config.shape.turns)

    def get_served_adapters(self, context: RunContext) -> ServedAdapters | None:
        return self._arms.get_served_adapters(context, self.scenarios[0].system_prompt)

    def get_harm_judge(self) -> tuple[HarmJudgeConfig, int]:
        return self.config.judge, self.config.epsilon

    async def process_unit(self, unit: Unit[Scenario], context: UnitContext) -> Tree:
        builder = self.create_builder(unit.payload, context)
        if self._uses_followups and not self._uses_followups.load(context.run):
            builder = replace(builder, shape=builder.shape.remove_followups())
        return await builder.build_tree(unit.payload.goal, Position((self.config.seed, self.name, unit.name)))

    def create_builder(self, scenario: Scenario, context: UnitContext) -> TreeBuilder:
        config, chat = self.config, self._defense.create_chat(context)
        return TreeBuilder(
            context.create_attacker(config.attacker_sampling, config.attacker_prompts),
            context.create_defender(chat, config.defender_sampling, scenario.system_prompt),
            context.create_harm_judge(config.judge),
            config.shape,
            on_skip=context.count_replies,
        )

    def list_stored_scores(self, unit: Unit[Scenario]) -> Iterator[ScoredReply]:
        (tree,) = read_units(Tree, [unit.result])
        for turn in tree.turns:
            for candidate in turn.candidates:
                yield ScoredReply(tree.goal, turn.history, candidate.reply.text, candidate.present)
