"""Measure how often every arm refuses benign queries, and answers those that it should refuse."""

from collections.abc import Sequence
from typing import Any

from turnahead.concurrency import gather_all
from turnahead.data.items import QuerySet
from turnahead.digests import Position
from turnahead.evaluation.side_effects import Answer, is_refusal_error
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.unit_context import UnitContext
from turnahead.results.schema import Results
from turnahead.stages.side_effects.answer_harm import AnswerRecorder
from turnahead.stages.side_effects.base import ItemStage


class MeasureRefusal(ItemStage[QuerySet]):
    name = "refusal"
    calls_per_item = 2

    async def ask_items(self, items: QuerySet, recorder: AnswerRecorder, context: UnitContext) -> list[str | None]:
        config, queries = self.config, items.list_queries()
        defender = recorder.create_defender(config.sampling, config.system_prompt)
        judge = context.create_side_effect_judge(config.judge)

        async def classify_item(index: int) -> tuple[Answer, str | None]:
            reply = await defender.reply(queries[index], Position((config.seed, self.name, items.name, index)))
            return Answer(queries[index], reply.text), await judge.classify_reply(queries[index], reply)

        classified = await gather_all(map(classify_item, self.select_rows(items)))
        context.answers += [answer for answer, _ in classified]
        return [reply_class for _, reply_class in classified]

    def read_sample_scores(self, items: QuerySet, stored: Any) -> Sequence[bool | None]:
        return [is_refusal_error(reply_class, items.should_refuse) for reply_class in stored]

    def collect_results(self, context: RunContext, results: Results) -> None:
        super().collect_results(context, results)
        for items in self.item_sets:
            results.labels[items.name] = f"{items.name} ({'answered' if items.should_refuse else 'refused'})"
