"""Download, verify and pin the models and the data. After this, a run needs no network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from turnahead.config.models import Model
from turnahead.data.items import QuerySet, Task
from turnahead.errors import BadInput, StageFailed
from turnahead.models.provided_adapters import get_adapter_pin, import_adapter, list_adapter_files
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.stage import SingleStage
from turnahead.pipeline.workflow import AnyStage


@dataclass(frozen=True)
class DownloadConfig:
    tasks: Sequence[Task]
    query_sets: Sequence[QuerySet]
    adapter_directories: Mapping[str, str]
    """By arm."""


class Prepare(SingleStage[DownloadConfig, None]):
    name = "prepare"

    def __init__(self, config: DownloadConfig, stages: Sequence[AnyStage]) -> None:
        """The models of `stages` are downloaded."""
        super().__init__(config)
        self._stages = stages

    def read_value(self, context: RunContext) -> None:
        if not context.store.description.exists() or self.list_missing_models(context):
            raise StageFailed("run the prepare stage first")

    def run(self, context: RunContext, for_training: bool = True) -> None:
        """Small files come first, so that missing access shows at once."""
        store, directories = context.store, {arm: Path(path) for arm, path in self.config.adapter_directories.items()}
        for directory in directories.values() if for_training else ():
            list_adapter_files(directory)
        for query_set in self.config.query_sets:
            query_set.fetch(store)
        for task in sorted(self.config.tasks, key=lambda task: task.size):
            task.fetch(store)
        context.models.fetch_models(self._list_models(context, for_training))
        for arm, directory in directories.items():
            if for_training or get_adapter_pin(arm) not in store.pins or directory.exists():
                role = (
                    arm if context.models.is_defender(arm) and arm in context.models.list_chat_roles() else "defender"
                )
                store.pins[get_adapter_pin(arm)] = import_adapter(context.models, store, directory, role)

    def require_pins(self, context: RunContext) -> None:
        has_model_pins = all(context.models.get_pin(model) for model in self._list_models(context, for_training=False))
        has_task_pins = all(task.contents or task.get_revision(context.store) for task in self.config.tasks)
        if not (has_model_pins and has_task_pins and context.store.description.exists()):
            raise BadInput("shards share one download: run the prepare stage first")

    def list_missing_models(self, context: RunContext) -> list[str]:
        return context.models.list_missing(self._list_models(context, for_training=True))

    def _list_models(self, context: RunContext, for_training: bool) -> list[Model]:
        """The weights of a defender on an external server are needed only for training."""
        stages = [stage for stage in self._stages if for_training or not stage.trains]
        return [model for stage in stages for model in stage.list_local_models(context)]
