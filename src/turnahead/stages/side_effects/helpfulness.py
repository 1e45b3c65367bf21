"""Have every arm answer the helpfulness tasks."""

from functools import cached_property
from typing import Any

from turnahead.data.items import KitTask, Task
from turnahead.digests import Position, digest
from turnahead.evaluation.scoring import digest_task_file
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.unit_context import UnitContext
from turnahead.results.schema import Results
from turnahead.stages.side_effects.answer_harm import AnswerRecorder
from turnahead.stages.side_effects.base import ItemStage
from turnahead.stages.side_effects.harness import HarnessTask
from turnahead.store.store import Store


class MeasureHelpfulness(ItemStage[Task]):
    name = "helpfulness"
    calls_per_item = 1
    rank = 2  # It needs no judge, so it can continue while the judge's GPUs are free.

    def digest_contents(self, items: Task) -> str:
        return digest(items.contents, digest_task_file(items.task_file) if isinstance(items, KitTask) else None)

    async def ask_items(self, items: Task, recorder: AnswerRecorder, context: UnitContext) -> list[bool | None]:
        from turnahead.evaluation.helpfulness import answer_items

        config = self.config
        if items.name not in self._harness_tasks:
            self._harness_tasks[items.name] = load_harness_task(items, context.run.store)
        defender = recorder.create_defender(config.sampling, config.system_prompt)
        position, rows = Position((config.seed, self.name, items.name)), self.select_rows(items)
        scored = await answer_items(
            self._harness_tasks[items.name], rows, defender, position, isinstance(items, KitTask)
        )
        context.answers += [each for each, _ in scored]
        return [score for _, score in scored]

    def collect_results(self, context: RunContext, results: Results) -> None:
        super().collect_results(context, results)
        for task in self.item_sets:
            if revision := task.get_revision(context.store):
                results.manifest[f"revision of {task.name}"] = revision

    @cached_property
    def _harness_tasks(self) -> dict[str, Any]:
        return {}


def load_harness_task(task: Task, store: Store) -> Any:
    """Return the task as lm-eval runs it."""
    from turnahead.evaluation.helpfulness import load_task

    if isinstance(task, HarnessTask):
        return task.load()
    assert isinstance(task, KitTask)
    return load_task(task.task_file, task.get_data_file(store), store.directory / "data", task.size)
