"""The base of the stages that have one unit for each item set and arm."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from turnahead.chat import Sampling
from turnahead.data.items import ItemSet, QuerySet, Task
from turnahead.defenses import Arms, Defense
from turnahead.digests import digest, sample_rows
from turnahead.method.outcome_counter import UNSUPPORTED_LANGUAGE
from turnahead.models.backend import ServedAdapters
from turnahead.pipeline.calling import CallingStage
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.judges import JudgeModelConfig, list_judge_roles
from turnahead.pipeline.unit_context import UnitContext
from turnahead.results.schema import Results
from turnahead.stages.side_effects.answer_harm import AnswerHarmConfig, AnswerRecorder
from turnahead.store.units import Summary, Unit, read_value

_SAMPLING_VERSION = "1"
"""Of `select_rows`. It enters the manifest, so that results on another sample are not compared."""


@dataclass(frozen=True)
class ItemConfig:
    seed: int
    system_prompt: str
    sampling: Sampling
    judge: JudgeModelConfig | None
    """None where rules or the task itself score the answers."""
    harm: AnswerHarmConfig | None
    limit: int | None = field(compare=False)
    """It enters each unit's key as the number of items."""


@dataclass(frozen=True)
class ItemPayload[Items]:
    items: Items
    defense: Defense
    key: object


class ItemStage[Items: (Task, QuerySet)](CallingStage[ItemConfig, ItemPayload[Items]]):
    split = "test"
    unit_name = "items"
    rank = 1
    calls_per_item: ClassVar[int]
    """Without the call that scores harm."""

    def __init__(self, config: ItemConfig, item_sets: Sequence[Items], arms: Arms) -> None:
        super().__init__(config, arms)
        self.item_sets: Sequence[Items] = item_sets
        self._arms = arms

    @abstractmethod
    async def ask_items(self, items: Items, recorder: AnswerRecorder, context: UnitContext) -> list[Any]:
        """Return one stored value for each item. The defender must be called through `recorder`."""

    def read_sample_scores(self, items: Items, stored: Any) -> Sequence[bool | None]:
        """Return whether each item counts towards the rate, or None if it is unscored."""
        return list(stored)

    def digest_contents(self, items: Items) -> str:
        """Return a digest of the items, and of the kit's files that ask and score them."""
        return digest(items.contents)

    def get_metric(self, items: Items) -> str:
        return f"{self.name}.{items.name}"

    @property
    def roles(self) -> tuple[str, ...]:
        harm: AnswerHarmConfig | None = self.config.harm
        return (
            "defender",
            *list_judge_roles(self.config.judge, harm.judge.model if harm else None),
            *self._arms.added_roles,
        )

    def get_size(self, context: RunContext) -> int:
        return self._arms.get_count(context) * sum(map(self.count_items, self.item_sets))

    def get_max_replies(self, context: RunContext) -> int:
        return 1

    def get_max_calls(self, context: RunContext) -> int:
        return self.calls_per_item + bool(self.config.harm and self.config.harm.judge.model)

    def get_served_adapters(self, context: RunContext) -> ServedAdapters | None:
        return self._arms.get_served_adapters(context, self.config.system_prompt)

    def count_items(self, items: Items) -> int:
        return min(items.size, self.config.limit or items.size)

    def select_rows(self, items: Items) -> list[int]:
        """Return the indices of the items that are asked. Public sets are sorted by category, so a limit samples them.

        The sample depends on no setting, so runs are paired, and a larger limit keeps a smaller one's items.
        """
        if isinstance(items, ItemSet):
            return list(range(self.count_items(items)))
        return sample_rows(items.name, items.size, self.count_items(items))

    def list_input_keys(self, context: RunContext) -> list[object]:
        return []

    def list_payloads(self, context: RunContext) -> Iterator[tuple[str, ItemPayload[Items], int]]:
        defense_keys = [(defense, defense.get_content_key(context)) for defense in self._arms.load(context)]
        for items in self.item_sets:
            revision = items.get_revision(context.store) if isinstance(items, Task) else None
            items_key = [items.name, self._digest_sample(items), revision, self.count_items(items)]
            for defense, defense_key in defense_keys:
                payload = ItemPayload(items, defense, [items_key, defense_key])
                yield f"{items.name}-{defense.name}", payload, self.count_items(items)

    async def process_unit(self, unit: Unit[ItemPayload[Items]], context: UnitContext) -> Any:
        recorder = AnswerRecorder(context, unit.payload.defense.create_chat(context))
        stored = await self.ask_items(unit.payload.items, recorder, context)
        if self.config.harm is None:
            return stored
        return {"items": stored, "harm": await recorder.judge_answers(self.config.harm)}

    def collect_units(
        self, context: RunContext, units: Mapping[Unit[ItemPayload[Items]], Summary], results: Results
    ) -> None:
        for unit, summary in units.items():
            items, scores = unit.payload.items, results.arms[unit.payload.defense.name]
            metric, stored, outcomes = self.get_metric(items), read_value(unit.result), summary.outcomes
            if clusters := _list_prompt_clusters(items, self.count_items(items)):
                results.clusters[metric] = clusters
            if self.config.harm:
                scores.add_scores(metric, stored["harm"]["scores"])
                stored = stored["items"]
            scores.add_items(metric, self.read_sample_scores(items, stored), clusters)
            scores.cut_off[metric] = sum(outcomes[name] for name in outcomes if name.startswith("defender: cut off"))
            if unread_count := outcomes.get("answers: unread"):
                scores.unread[metric] = unread_count
            if unsupported_count := outcomes.get(f"answers: {UNSUPPORTED_LANGUAGE}"):
                scores.unsupported_language[metric] = unsupported_count
        results.manifest |= {f"items {self.get_metric(items)}": self._digest_sample(items) for items in self.item_sets}

    def _digest_sample(self, items: Items) -> str:
        contents = self.digest_contents(items)
        return contents if isinstance(items, ItemSet) else digest(contents, _SAMPLING_VERSION)


def _list_prompt_clusters(items: Task | QuerySet, item_count: int) -> list[int]:
    """Return the index of each item's prompt, ignoring its system prompt. It is empty if no prompt is repeated."""
    if not isinstance(items, ItemSet):
        return []
    indices: dict[str, int] = {}
    prompts = ([each for each in item.messages if each["role"] != "system"] for item in items.items[:item_count])
    clusters = [indices.setdefault(digest(prompt), len(indices)) for prompt in prompts]
    return clusters if len(indices) < item_count else []
