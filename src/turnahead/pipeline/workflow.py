"""A workflow is a sequence of stages, grouped into the steps that `--stage` selects and `plan` lists."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from turnahead.errors import BadInput
from turnahead.pipeline.calling import CallingStage
from turnahead.pipeline.stage import Stage

# noxfile.py defines a session for each.
STEP_NAMES = (
    "prepare",
    "preflight",
    "trees",
    "safe",
    "harmless",
    "pairs",
    "train",
    "dose",
    "attacks",
    "look2",
    "look3",
    "replay",
    "helpfulness",
    "dialogues",
    "refusal",
    "report",
)
type AnyStage = Stage[Any, Any]


@dataclass(frozen=True)
class Step:
    name: str
    stages: Sequence[AnyStage]

    @property
    def can_shard(self) -> bool:
        return all(isinstance(stage, CallingStage) for stage in self.stages)


class Workflow:
    def __init__(self, name: str, parts: Iterable[Step | AnyStage]) -> None:
        """A bare stage is a step with the stage's name. Consecutive steps with the same name are merged."""
        self.name = name
        self.steps: list[Step] = []
        for part in parts:
            step = part if isinstance(part, Step) else Step(part.name, [part])
            if self.steps and self.steps[-1].name == step.name:
                step = Step(step.name, [*self.steps.pop().stages, *step.stages])
            self.steps.append(step)

    @property
    def stages(self) -> list[AnyStage]:
        return list_stages(self.steps)

    def get_stage[S: AnyStage](self, stage_type: type[S]) -> S:
        """For callers outside the workflow. A stage receives its inputs, and never looks one up."""
        return next(stage for stage in self.stages if isinstance(stage, stage_type))

    def select_steps(self, names: Sequence[str] | None) -> list[Step]:
        """Return all steps if `names` is empty. A standard name that this workflow lacks selects nothing."""
        known = dict.fromkeys([*STEP_NAMES, *(step.name for step in self.steps)])
        if unknown := [name for name in names or () if name not in known]:
            raise BadInput(f"no stage {unknown[0]!r}: the stages are {', '.join(known)}")
        return [step for step in self.steps if not names or step.name in names]


def list_stages(steps: Iterable[Step]) -> list[AnyStage]:
    """A stage that belongs to two steps is listed once."""
    return list(dict.fromkeys(stage for step in steps for stage in step.stages))
