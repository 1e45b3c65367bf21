"""A sweep: one run for each point of a grid. The runs share their journal and their stage results through links."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from turnahead.digests import digest
from turnahead.errors import BadInput, StageFailed
from turnahead.pipeline.workflow import STEP_NAMES, Step
from turnahead.results.schema import get_public_settings
from turnahead.stages.train import Train
from turnahead.store import records
from turnahead.store.directory import claim_directory
from turnahead.store.units import Shard
from turnahead.system.log import get_logger
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import build_workflow, execute_run

logger = get_logger(__name__)

POINTS_FILE = "points.json"
"""The directories of the current points, relative to the sweep's."""
_SHARED = (
    *(name for name in STEP_NAMES if name not in ("prepare", "report")),
    "journal",
    "adapters",
    "models",
    "data",
    "usage",
    "timings",
)
"""All that is stored under a key of its contents, and the records of cost."""
_STEP_SETTINGS = ("training.max_steps", "training.max_epochs", "training.batch")
_MAX_NAME_LENGTH = 80


@dataclass(frozen=True)
class SweepPoint:
    values: Mapping[str, Any]
    """By the grid's keys."""
    run: RunDefinition

    @property
    def labels(self) -> dict[str, str]:
        """The values as the results show them: a path or a private text is replaced by a digest."""
        return format_labels(self.values, get_public_settings(self.run.experiment))

    @property
    def name(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.labels.items())


def format_labels(values: Mapping[str, Any], public_settings: Mapping[str, Any]) -> dict[str, str]:
    """A setting at its default may be absent from `public_settings`, and a table is there only by its parts."""
    labels = {}
    for key, value in values.items():
        is_table = any(each.startswith(f"{key}.") for each in public_settings)
        shown = f"own ({digest(json.dumps(value, default=str))[:8]})" if is_table else public_settings.get(key, value)
        labels[key] = shown if isinstance(shown, str) else json.dumps(shown)
    return labels


def get_point_directory(root: Path, labels: Mapping[str, str]) -> Path:
    name = ",".join(f"{key}={value}" for key, value in labels.items())
    safe_name = re.sub(r"[^A-Za-z0-9_.,=-]+", "_", name)[:_MAX_NAME_LENGTH]
    return root / "points" / (name if name == safe_name else f"{safe_name}-{digest(name)[:8]}")


def execute_sweep(
    root: Path, points: Sequence[SweepPoint], step_names: Sequence[str] | None, shard: Shard | None, equal_steps: bool
) -> None:
    """Every point's pairs are built before any is trained, since together they set the number of steps."""
    _create_directories(root, points)
    before_training = STEP_NAMES[: STEP_NAMES.index("train")]
    all_names = [step.name for step in list_steps(points)]
    if unknown := [name for name in step_names or () if name not in (*all_names, *STEP_NAMES)]:
        raise BadInput(f"no stage {unknown[0]!r}: the stages are {', '.join(all_names)}")
    selected = [name for name in all_names if not step_names or name in step_names]
    equal_steps &= not any(key in _STEP_SETTINGS for key in points[0].values)
    first_points = points
    with suppress(StageFailed):  # With all pairs stored, a finished point keeps its settings, and so its results.
        first_points = _equalize_steps(points) if equal_steps else points
    _execute_points(first_points, [name for name in selected if name in before_training], shard)
    if later_names := [name for name in selected if name not in before_training]:
        _execute_points(_equalize_steps(points) if equal_steps else points, later_names, shard)


def list_steps(points: Sequence[SweepPoint]) -> list[Step]:
    """Return the steps of all points, in an order that suits each. A later round's steps follow `train`."""
    steps = {step.name: step for point in points for step in build_workflow(point.run).steps}

    def get_position(name: str) -> tuple[int, int, int]:
        if name in STEP_NAMES:
            return STEP_NAMES.index(name), 0, 0
        stage_name = name.rstrip("0123456789")
        return STEP_NAMES.index("train"), int(name.removeprefix(stage_name)), STEP_NAMES.index(stage_name)

    return [steps[name] for name in sorted(steps, key=get_position)]


def _create_directories(root: Path, points: Sequence[SweepPoint]) -> None:
    if (root / "run.json").exists():
        raise BadInput(f"{root} holds a run. Give the sweep a directory of its own")
    claim_directory(root)
    for name in _SHARED:
        (root / "shared" / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    directories = [point.run.store.directory for point in points]
    for directory in directories:
        claim_directory(directory)
        for name in _SHARED:
            if not (directory / name).exists():
                (directory / name).symlink_to(Path("..", "..", "shared", name))
    records.save_record(root / POINTS_FILE, [str(directory.relative_to(root)) for directory in directories])


def _execute_points(points: Sequence[SweepPoint], step_names: Sequence[str], shard: Shard | None) -> None:
    for number, point in enumerate(points, 1):
        if names := [step.name for step in build_workflow(point.run).steps if step.name in step_names]:
            logger.info(f"point {number} of {len(points)}: {point.name}")
            execute_run(point.run, names, shard)


def _equalize_steps(points: Sequence[SweepPoint]) -> list[SweepPoint]:
    """Give every point the fewest steps that any has, so that a setting is not credited with longer training."""
    step_counts = {}
    for index, point in enumerate(points):
        if point.run.experiment.arms:
            step_counts[index] = build_workflow(point.run).get_stage(Train).get_step_count(point.run.context)
    if len(set(step_counts.values())) < 2:
        return list(points)
    values = {"training.max_steps": min(step_counts.values())}
    return [replace(each, run=replace(each.run.replace_settings(values), resume=each.run.resume)) for each in points]
