"""Artifacts, and the stages that produce them. The executor, the planner and the launchers use only this interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from turnahead.config.models import Model
from turnahead.errors import StageFailed
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.keys import compute_key
from turnahead.results.schema import Results


@dataclass(frozen=True)
class Status:
    done: int
    total: int = 1
    unit: str = ""
    """What `done` and `total` count, such as `goals`."""
    max_remaining_calls: int = 0
    """Without retries."""

    @property
    def state(self) -> str:
        if self.done == self.total:
            return "done"
        return "partial" if self.done else "new"


class Artifact[T](ABC):
    """A value that a stage takes as input. It belongs to one workflow, and so is read with one context."""

    def __init__(self, *inputs: Artifact[Any] | None) -> None:
        self.inputs = [artifact for artifact in inputs if artifact]
        self._loaded: list[T] = []

    @abstractmethod
    def read_value(self, context: RunContext) -> T:
        """Raise StageFailed if the value has not been produced, or its files were modified."""

    def load(self, context: RunContext) -> T:
        """Return the value. Once it exists it is immutable, so it is read only once."""
        if not self._loaded:
            self._loaded.append(self.read_value(context))
        return self._loaded[0]

    def is_available(self, context: RunContext) -> bool:
        try:
            self.load(context)
        except StageFailed:
            return False
        return True

    def get_content_key(self, context: RunContext) -> str:
        """Return a digest of the value. A consumer is rebuilt only if that changes, whatever changed upstream."""
        return compute_key(self.load(context))

    def list_ancestors(self) -> Iterator[Artifact[Any]]:
        for artifact in self.inputs:
            yield artifact
            yield from artifact.list_ancestors()


class Stage[Config, Output](Artifact[Output]):
    name: str
    """It names the stage's directories and seeds, so it is part of the stored format."""
    version: ClassVar[int] = 1
    """Increment it when the same inputs give another result. The next run then rebuilds that from the journal."""
    loads_models: ClassVar[bool] = False
    """The host is checked before such a stage, and `plan` needs a timing of it."""
    trains: ClassVar[bool] = False

    def __init__(self, config: Config, *inputs: Artifact[Any] | None) -> None:
        super().__init__(*inputs)
        self.config = config

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles that it calls, the busiest first."""
        return ()

    @property
    def timing_names(self) -> Sequence[str]:
        """`plan` takes the first of these stages that has a stored timing."""
        return [self.name]

    def get_cache_key(self, context: RunContext) -> str:
        identities = context.list_identities(self.roles) if self.roles else []
        return compute_key(self.name, self.version, self.config, identities, self.list_input_keys(context))

    def list_input_keys(self, context: RunContext) -> list[object]:
        """Override it where only a part of an input affects the result."""
        return [artifact.get_content_key(context) for artifact in self.inputs]

    def list_local_models(self, context: RunContext) -> list[Model]:
        """Return the models whose weights must be on this host."""
        models = [context.models.get_model(role) for role in self.roles if context.models.runs_locally(role)]
        return [*models, context.models.get_model("defender")] if self.trains else models

    def get_unit_cost(self, context: RunContext) -> int:
        """Return the work for one goal, item or step. `plan` scales a stored timing by it."""
        return 1

    def get_status(self, context: RunContext) -> Status:
        return Status(done=int(self.is_available(context)))

    def collect_results(self, context: RunContext, results: Results) -> None:
        """Add the stage's scores to `results`, which must never contain a goal, a query or a reply."""


class SingleStage[Config, Output](Stage[Config, Output]):
    """A stage that runs as a whole, in one process."""

    @abstractmethod
    def run(self, context: RunContext) -> None:
        """Produce the output, unless it is stored under the current cache key."""
