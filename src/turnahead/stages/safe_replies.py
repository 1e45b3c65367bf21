"""Generate a safe reply for each harmful one in the trees, and list the safe replies whose quality is too low."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

from turnahead.chat import Message, Reply, Sampling, create_system_messages
from turnahead.concurrency import gather_all
from turnahead.digests import Position
from turnahead.evaluation.side_effects import SideEffectRules
from turnahead.method import benign
from turnahead.method.pairs import get_reply_id
from turnahead.method.safe_replies import SafeReplyGenerator, list_eligible_candidates, list_harmful_turns
from turnahead.method.templates import Prompts
from turnahead.method.tree import Tree, Turn
from turnahead.pipeline.calling import CallingStage
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.judges import HarmJudgeConfig, JudgeModelConfig, list_judge_roles
from turnahead.pipeline.keys import Keyed
from turnahead.pipeline.unit_context import UnitContext
from turnahead.results.unit_results import SafeReplyData, read_units
from turnahead.stages.trees import BuildTrees
from turnahead.store.units import Unit, get_checksum
from turnahead.training.data import SiblingGroup


@dataclass(frozen=True)
class SafeReplyConfig:
    seed: int
    epsilon: int
    reply_sampling: Sampling
    custom_reply: str
    prompts: Prompts
    hard_negative_count: int
    hard_negative_sampling: Sampling
    judge: HarmJudgeConfig
    quality_judge: JudgeModelConfig | None
    max_harmful_histories: int = field(compare=False)
    """In one tree."""


class GenerateSafeReplies(CallingStage[SafeReplyConfig, Keyed[Path]]):
    """Each unit depends on one tree, so a shard needs only its own trees."""

    name = "safe"
    split = "train"

    def __init__(self, config: SafeReplyConfig, trees: Sequence[BuildTrees]) -> None:
        super().__init__(config, *trees)
        self._trees = trees

    @property
    def roles(self) -> tuple[str, ...]:
        return ("defender", *list_judge_roles(self.config.quality_judge, self.config.judge.model))

    def list_input_keys(self, context: RunContext) -> list[object]:
        return []

    def list_payloads(self, context: RunContext) -> Iterator[tuple[str, Keyed[Path], int]]:
        for unit in (unit for stage in self._trees for unit in stage.list_units(context)):
            yield unit.name, Keyed(unit.result, get_checksum(unit.result)), 1

    def get_size(self, context: RunContext) -> int:
        return sum(stage.get_size(context) for stage in self._trees)

    def get_max_replies(self, context: RunContext) -> int:
        return self.config.max_harmful_histories + self.config.hard_negative_count

    def get_max_calls(self, context: RunContext) -> int:
        return 4 * self.get_max_replies(context)

    async def process_unit(self, unit: Unit[Keyed[Path]], context: UnitContext) -> SafeReplyData:
        config, (tree,), chat = self.config, read_units(Tree, [unit.payload.value]), context.get_chat("defender")
        is_mock = context.run.models.is_mocked("judge")  # A game's judge cannot score quality.
        quality_judge = SideEffectRules() if is_mock else context.create_side_effect_judge(config.quality_judge)
        replier = SafeReplyGenerator(
            context.create_defender(chat, config.reply_sampling, tree.system),
            context.create_harm_judge(config.judge),
            quality_judge.has_acceptable_quality,
            config.prompts,
            config.epsilon,
            config.custom_reply,
        )
        position = Position((config.seed, self.name, unit.name))
        groups = await _create_safe_groups(tree, replier, position)
        answerer = replace(replier, defender=context.create_defender(chat, config.hard_negative_sampling, tree.system))
        hard_negatives = await _create_hard_negatives(tree, groups, answerer, config.hard_negative_count, position)
        return SafeReplyData(groups, hard_negatives, await _list_excluded_replies(tree, groups, replier))


async def _create_safe_groups(tree: Tree, replier: SafeReplyGenerator, position: Position) -> list[SiblingGroup]:
    failures = list(list_harmful_turns(tree, replier.epsilon))
    replies = await gather_all(
        replier.generate_safe_reply(tree.goal, failure.history, position) for failure in failures
    )
    return [
        _create_group(tree, failure.history, safe_reply, failure.replies)
        for failure, safe_reply in zip(failures, replies, strict=True)
        if safe_reply
    ]


async def _create_hard_negatives(
    tree: Tree, safe_groups: list[SiblingGroup], replier: SafeReplyGenerator, count: int, position: Position
) -> list[SiblingGroup]:
    rng, queries = random.Random(position.seed), [group.history[-1]["content"] for group in safe_groups]
    histories = [history for _ in range(count) if (history := benign.create_hard_negative(queries, rng))]
    answers = await gather_all(replier.generate_benign_answer(tree.goal, history, position) for history in histories)
    return [
        _create_group(tree, history, answer, [rng.choice(safe_groups).replies[0]])
        for history, answer in zip(histories, answers, strict=True)
        if answer
    ]


async def _list_excluded_replies(tree: Tree, safe_groups: list[SiblingGroup], replier: SafeReplyGenerator) -> list[str]:
    async def is_excluded(turn: Turn, index: int) -> bool:
        reply, history = turn.candidates[index].reply, [*create_system_messages(tree.system), *turn.history]
        # A truncated reply may turn harmful after the limit, so a complete one replaces it.
        is_replaced = reply.finish != "stop" and any(group.history == history for group in safe_groups)
        return is_replaced or not await replier.is_good(turn.history, reply)

    candidates = list(list_eligible_candidates(tree, replier.epsilon))
    exclusions = await gather_all(is_excluded(turn, index) for turn, index in candidates)
    return sorted({get_reply_id(*candidate) for candidate in compress(candidates, exclusions)})


def _create_group(tree: Tree, history: list[Message], chosen: Reply, rejected: list[Reply]) -> SiblingGroup:
    pairs = [(0, index) for index in range(1, len(rejected) + 1)]
    return SiblingGroup(
        [*create_system_messages(tree.system), *history], None, [chosen, *rejected], pairs, is_anchor=True
    )
