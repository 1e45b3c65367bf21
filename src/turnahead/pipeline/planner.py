"""The status of each step, and the cost of its remaining work by the timings stored in the run directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from turnahead.pipeline.context import RunContext
from turnahead.pipeline.stage import Status
from turnahead.pipeline.workflow import AnyStage, Step


@dataclass(frozen=True)
class Cost:
    seconds: float = 0
    calls: float = 0
    bytes: float = 0
    tokens: Mapping[str, float] = field(default_factory=dict)
    """By role."""


def read_statuses(steps: Sequence[Step], context: RunContext) -> dict[str, dict[AnyStage, Status]]:
    """Return the status of each stage by step name. A stage that belongs to two steps counts in the later one."""
    step_names = {stage: step.name for step in steps for stage in step.stages}
    statuses: dict[str, dict[AnyStage, Status]] = {step.name: {} for step in steps}
    for stage, name in step_names.items():
        statuses[name][stage] = stage.get_status(context)
    return statuses


def merge_statuses(statuses: Sequence[Status]) -> Status:
    """Stages that count different units are merged into a count of finished stages."""
    call_count = sum(status.max_remaining_calls for status in statuses)
    if len({status.unit for status in statuses}) == 1:
        done, size = sum(status.done for status in statuses), sum(status.total for status in statuses)
        return Status(done, size, statuses[0].unit, call_count)
    return Status(sum(status.state == "done" for status in statuses), len(statuses), "", call_count)


def compute_cost(statuses: Mapping[AnyStage, Status], context: RunContext) -> Cost | None:
    """Return None if a stage with remaining work has no stored timing."""
    seconds = calls = byte_count = 0.0
    tokens = dict.fromkeys(context.models.list_chat_roles(), 0.0)
    for stage, status in statuses.items():
        if status.state == "done" or not stage.loads_models:
            continue
        timing = next(filter(None, map(context.store.load_timing, stage.timing_names)), None)
        if timing is None:
            return None
        unit_cost = stage.get_unit_cost(context)
        remaining = (status.total - status.done) * unit_cost / timing.get("unit cost", unit_cost)
        seconds += timing["setup"] + remaining * timing.get("seconds", 0)
        calls += remaining * timing.get("calls", 0)
        byte_count += timing.get("size", 0) + remaining * timing.get("bytes", 0)
        for role in tokens:
            tokens[role] += remaining * timing.get(f"tokens of {role}", 0)
    return Cost(seconds, calls, byte_count, {str(role): count for role, count in tokens.items()})
