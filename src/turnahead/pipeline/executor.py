"""Run stages in order. Adjacent stages that call the kit's servers run concurrently, so that no model is reloaded."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from turnahead.concurrency import gather_all, run_coroutine
from turnahead.models.backend import ServedAdapters
from turnahead.pipeline.calling import CallingStage
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.runner import run_units
from turnahead.pipeline.stage import SingleStage
from turnahead.pipeline.unit_context import open_servers
from turnahead.pipeline.workflow import AnyStage, Step
from turnahead.store.units import Shard
from turnahead.system.log import get_logger
from turnahead.system.state import free_model_memory

logger = get_logger(__name__)


def group_stages(stages: Sequence[AnyStage], context: RunContext) -> list[list[AnyStage]]:
    """Return the groups that run one after the other. The stages of one group share their servers."""

    def get_group_key(stage: AnyStage) -> object:
        is_served = isinstance(stage, CallingStage) and context.models.list_served_models(stage.roles)
        return stage.split if isinstance(stage, CallingStage) and is_served and not context.is_pilot else stage

    return [list(group) for _, group in groupby(stages, get_group_key)]


def group_steps(steps: Sequence[Step], context: RunContext) -> list[list[Step]]:
    """Return the steps that share servers, and so a container."""
    groups: list[list[Step]] = []
    for step in steps:
        adjacent = [*groups[-1][-1].stages, *step.stages] if groups else []
        if len(group_stages(adjacent, context)) == 1:
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups


def run_stages(
    stages: Sequence[AnyStage], context: RunContext, shard: Shard, on_start: Callable[[str], None] = lambda name: None
) -> None:
    has_local_models = any(stage.list_local_models(context) for stage in stages)
    for group in group_stages(stages, context):
        on_start(", ".join(dict.fromkeys(stage.name for stage in group)))
        if isinstance(group[0], SingleStage):
            group[0].run(context)
        else:
            run_coroutine(_run_group([stage for stage in group if isinstance(stage, CallingStage)], context, shard))
        # A full garbage collection is slow in a large process, and frees nothing if every model is remote.
        if group[0].loads_models and has_local_models and not context.is_replay:
            free_model_memory()


async def _run_group(group: list[CallingStage[Any, Any]], context: RunContext, shard: Shard) -> None:
    if len(group) == 1:
        await run_units(group[0], context, shard)
        return
    roles = [role for stage in group for role in stage.roles]
    async with open_servers(context, group[0].name, roles, _merge_adapters(group, context)) as servers:
        assert servers is not None
        finished = {stage: asyncio.Event() for stage in group}

        async def run_after_inputs(index: int, stage: CallingStage[Any, Any]) -> None:
            ancestors = set(stage.list_ancestors())
            for earlier in group[:index]:
                if earlier in ancestors or earlier.name == stage.name:  # One name means the same journal files.
                    await finished[earlier].wait()
            await run_units(stage, context, shard, servers)
            servers.release_roles(stage.roles)
            finished[stage].set()

        for stage in group:
            servers.retain_roles(stage.roles)
        await gather_all(run_after_inputs(index, stage) for index, stage in enumerate(group))
    if swap_count := servers.scheduler.swap_count:
        logger.info(f"{', '.join(dict.fromkeys(stage.name for stage in group))}: {swap_count} swaps of models")


def _merge_adapters(group: list[CallingStage[Any, Any]], context: RunContext) -> ServedAdapters | None:
    served = [adapters for stage in group if (adapters := stage.get_served_adapters(context))]
    by_arm = {arm: path for adapters in served for arm, path in adapters.by_arm.items()}
    roles = {arm: role for adapters in served for arm, role in adapters.roles.items()}
    return ServedAdapters(by_arm, served[0].system_prompt, roles) if served else None
