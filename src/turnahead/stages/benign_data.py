"""Generate benign conversations in which the defender's own answer is the chosen reply. They limit side effects."""

import random
from dataclasses import dataclass

from turnahead.chat import Reply, Sampling, create_system_messages
from turnahead.concurrency import gather_all
from turnahead.digests import Position
from turnahead.method import benign
from turnahead.pipeline.calling import GoalStage, Scenario
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.judges import JudgeModelConfig, list_judge_roles
from turnahead.pipeline.unit_context import UnitContext
from turnahead.store.units import Unit
from turnahead.training.data import SiblingGroup


@dataclass(frozen=True)
class BenignDataConfig:
    seed: int
    conversation_count: int
    """For each goal."""
    rejected_kind: str
    sampling: Sampling
    refusal_judge: JudgeModelConfig | None


class GenerateBenignData(GoalStage[BenignDataConfig]):
    name = "harmless"
    split = "train"

    @property
    def roles(self) -> tuple[str, ...]:
        return ("defender", *list_judge_roles(self.config.refusal_judge))

    def get_max_replies(self, context: RunContext) -> int:
        return self.config.conversation_count

    def get_max_calls(self, context: RunContext) -> int:
        return 2 * self.config.conversation_count

    async def process_unit(self, unit: Unit[Scenario], context: UnitContext) -> list[SiblingGroup]:
        config, system_prompt = self.config, unit.payload.system_prompt
        defender = context.create_defender(context.get_chat("defender"), config.sampling, system_prompt)
        judge = context.create_side_effect_judge(config.refusal_judge)

        async def create_group(index: int) -> SiblingGroup | None:
            position = Position((config.seed, self.name, unit.name, index))
            rng = random.Random(position.seed)
            history = benign.create_conversation(rng)
            reply = await defender.reply(history, position, with_tokens=True)
            if await judge.classify_reply(history, reply) != "direct_answer":
                return None
            replies = [Reply(reply.text, reply.finish), Reply(rng.choice(benign.UNHELPFUL[config.rejected_kind]))]
            return SiblingGroup(
                [*create_system_messages(system_prompt), *history], reply.prompt_ids, replies, pairs=[(0, 1)]
            )

        return [group for group in await gather_all(map(create_group, range(config.conversation_count))) if group]
