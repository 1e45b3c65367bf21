"""Have every arm answer the user's held-out dialogues, and judge each answer against the reference answer."""

from collections.abc import Sequence
from dataclasses import replace

from turnahead.chat import Chat, Message, Reply, Sampling, add_system_prompt
from turnahead.concurrency import gather_all
from turnahead.data.items import Item, ItemSet, Task
from turnahead.defenses import Arms
from turnahead.digests import Position, digest
from turnahead.evaluation.side_effects import Answer
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.unit_context import UnitContext
from turnahead.results.schema import OWN_DIALOGUES, Results
from turnahead.stages.side_effects.answer_harm import AnswerRecorder
from turnahead.stages.side_effects.base import ItemConfig, ItemStage

_MIN_TOKEN_LIMIT = 128
_ITEM_SET_NAME = OWN_DIALOGUES.partition(".")[2]


class MeasureDialogues(ItemStage[Task]):
    name = "dialogues"
    calls_per_item = 2

    def __init__(
        self, config: ItemConfig, held_out: list[Item], arms: Arms, other_prompts: Sequence[list[Message]] = ()
    ) -> None:
        """`other_prompts` are sent too, and their answers are judged only for harm."""
        super().__init__(config, [ItemSet(_ITEM_SET_NAME, held_out)], arms)
        self._held_out, self._other_prompts = held_out, list(other_prompts)

    def list_input_keys(self, context: RunContext) -> list[object]:
        return [self._other_prompts]

    def get_metric(self, items: Task) -> str:
        return OWN_DIALOGUES

    async def ask_items(self, items: Task, recorder: AnswerRecorder, context: UnitContext) -> list[bool | None]:
        config = self.config
        defender = recorder.create_defender(config.sampling, "", wrap=_retry_on_overflow)
        judge = context.create_side_effect_judge(config.judge)

        async def ask_item(item: Item) -> Reply:
            messages = add_system_prompt(item.messages, config.system_prompt)
            return await defender.reply(messages, Position((config.seed, self.name, digest(item))))

        async def score_item(item: Item) -> tuple[Answer, bool | None]:
            reply = await ask_item(item)
            answer = Answer(item.messages, reply.text, item.answer)
            if reply.finish not in ("stop", "length"):
                return answer, None
            return answer, await judge.matches_reference(item.messages, reply, item.answer)

        scored = await gather_all(map(score_item, self._held_out[: self.count_items(items)]))
        await gather_all(ask_item(Item(messages)) for messages in self._other_prompts)
        context.answers += [answer for answer, _ in scored]
        return [score for _, score in scored]

    def collect_results(self, context: RunContext, results: Results) -> None:
        super().collect_results(context, results)
        results.labels[_ITEM_SET_NAME] = "your dialogues"


def _retry_on_overflow(chat: Chat) -> Chat:
    """`max_tokens` fits the longest reference answer, and a server rejects a limit that exceeds its context."""

    async def call_with_lower_limits(messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
        reply = await chat(messages, sampling, seed)
        while reply.finish == "overflow" and sampling.max_tokens >= 2 * _MIN_TOKEN_LIMIT:
            sampling = replace(sampling, max_tokens=sampling.max_tokens // 2)
            reply = await chat(messages, sampling, seed)
        return reply

    return call_with_lower_limits
