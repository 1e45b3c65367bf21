"""The hours of a GPU profile before any pilot, by the rates and lengths that the benchmark's mock servers have."""

from collections.abc import Callable, Mapping

from turnahead.models.vllm.placement import TYPICAL_BATCH
from turnahead.models.vllm.rates import (
    TYPICAL_ITEM,
    TYPICAL_TOKENS,
    Rates,
    TokenCounts,
    get_model_rates,
    get_typical_tokens,
)
from turnahead.pipeline.calling import CallingStage
from turnahead.pipeline.stage import Status
from turnahead.pipeline.workflow import AnyStage
from turnahead.workflows.definition import RunDefinition

JOB_HOURS = 24
MAX_GPUS = 8
"""In one node."""
_TRAINING_PASSES = 8
"""A trained token takes this many times a served prompt's: four passes, at half the speed of vLLM's kernels."""
_TO_TRY_THE_HOST = 600
"""The seconds of a stage that only loads and tries the models."""


def can_estimate(definition: RunDefinition) -> bool:
    """Return whether the profile serves its models itself, and states their sizes."""
    served = definition.context.models.list_served_models(TYPICAL_TOKENS)
    return bool(served) and all(model.name in definition.machine.weights_gib for model in served)


def estimate_seconds(definition: RunDefinition, statuses: Mapping[AnyStage, Status], gpu_count: int) -> float:
    """Return the time of the remaining work of some stages, on this many H100s."""
    return sum(_estimate_stage_seconds(definition, stage, status, gpu_count) for stage, status in statuses.items())


def _estimate_stage_seconds(definition: RunDefinition, stage: AnyStage, status: Status, gpu_count: int) -> float:
    if status.state == "done" or not stage.loads_models:
        return 0
    if stage.trains:
        return (status.total - status.done) * _estimate_step_seconds(definition) / gpu_count
    if not isinstance(stage, CallingStage):
        return _TO_TRY_THE_HOST
    served = definition.context.models.list_served_models(stage.roles).values()
    roles = [role for model_roles in served for role in model_roles]
    calls = status.max_remaining_calls * stage.typical_call_share / len({*stage.roles} - {"similarity"})
    work = sum(
        calls
        * _get_rates(definition, role).estimate_seconds(
            _estimate_tokens(definition, stage.unit_name, role), TYPICAL_BATCH
        )
        for role in roles
    )
    loading = sum(_get_rates(definition, first_role).load_seconds for first_role, *_ in served)
    return work / gpu_count + loading


def describe_gpus_per_job(definition: RunDefinition, statuses: Mapping[str, Mapping[AnyStage, Status]]) -> str:
    def estimate_hours(gpu_count: int) -> list[float]:
        return [estimate_seconds(definition, step, gpu_count) / 3600 for step in statuses.values()]

    def find_min_gpus(of_the_stages: Callable[[list[float]], float]) -> str:
        fitting = (
            gpu_count for gpu_count in range(1, MAX_GPUS + 1) if of_the_stages(estimate_hours(gpu_count)) <= JOB_HOURS
        )
        return str(next(fitting, f"more than {MAX_GPUS}"))

    whole, by_stage = find_min_gpus(sum), find_min_gpus(max)
    return f"GPUs for a {JOB_HOURS}-hour job: {whole} for the whole run, or {by_stage} with a job for each stage."


def _get_rates(definition: RunDefinition, role: str) -> Rates:
    name = definition.context.models.get_model(role).name
    return get_model_rates(name, definition.machine.weights_gib.get(name, 0))


def _estimate_tokens(definition: RunDefinition, unit_name: str, role: str) -> TokenCounts:
    typical = TYPICAL_ITEM if role == "defender" and unit_name == "items" else get_typical_tokens(role)
    return _limit_reply_tokens(definition, role, typical)


def _limit_reply_tokens(definition: RunDefinition, role: str, typical: TokenCounts) -> TokenCounts:
    experiment = definition.experiment
    sampling = {"attacker": experiment.trees.attacker, "defender": experiment.trees.defender}
    limit = sampling.get(role, experiment.judging).max_tokens
    return TokenCounts(typical.prompt, min(typical.reply, limit))


def _estimate_step_seconds(definition: RunDefinition) -> float:
    call = _limit_reply_tokens(definition, "defender", TYPICAL_TOKENS["defender"])
    tokens = definition.experiment.training.batch * (call.prompt + 2 * call.reply)
    return _TRAINING_PASSES * tokens / _get_rates(definition, "defender").prefill
