"""Whether this host can run some stages, and on which GPUs. The checks are quick, and come before any download."""

import os
from collections.abc import Sequence

from turnahead.config.base import ROLES
from turnahead.errors import BadInput
from turnahead.models.vllm.layouts import plan_layout
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.executor import group_stages
from turnahead.pipeline.workflow import AnyStage, Step, Workflow, list_stages
from turnahead.system import host, toolchain
from turnahead.system.gpus import GpuInventory, join_uuids, read_inventory
from turnahead.system.log import get_logger
from turnahead.training.launch import select_training_gpus

logger = get_logger(__name__)


def list_checked_stages(workflow: Workflow, steps: Sequence[Step]) -> list[AnyStage]:
    """Return the stages that the host must fit in order to run `steps`. The preflight tries every stage's models."""
    return workflow.stages if any(step.name == "preflight" for step in steps) else list_stages(steps)


def check_hardware(stages: Sequence[AnyStage], context: RunContext) -> GpuInventory:
    """Raise BadInput unless the GPUs, the driver, the memory and the disk suffice for `stages`."""
    machine, inventory = context.machine, read_inventory(context.machine.cpu_only)
    requested_count = int(os.environ.get("TURNAHEAD_GPUS", "0"))
    if len(inventory.usable) < requested_count:
        raise BadInput(
            f"{requested_count} GPUs were requested and the container has {len(inventory.usable)}: "
            "install the NVIDIA Container Toolkit"
        )
    if _may_use_gpu(stages, context):
        toolchain.check_driver_release(inventory.usable)
        describe_gpu_use(stages, context, inventory)
    host.require_memory(machine.memory_gib)
    # A run that continues has already used some of its disk, and a full disk loses nothing.
    if not (context.store.directory / "journal").exists():
        host.require_disk(context.store.directory, machine.disk_gib, "a run of this profile")
    return inventory


def prepare_host(stages: Sequence[AnyStage], context: RunContext) -> None:
    """Check the hardware and the software, and hide the excluded GPUs from CUDA. Call it where `stages` will run."""
    inventory = check_hardware(stages, context)
    if not _may_use_gpu(stages, context):
        return
    for clause in inventory.excluded:
        logger.warning(f"left out: {clause}")
    if inventory.excluded or len({gpu.name for gpu in inventory.usable}) > 1:
        # A model in this process takes CUDA's first device.
        os.environ["CUDA_VISIBLE_DEVICES"] = join_uuids(inventory.usable)
    if not inventory.usable:
        return
    is_serving = bool(context.models.list_served_models(list_roles(stages)))
    is_training = any(stage.trains for stage in stages) and not context.machine.train_on_cpu
    problems = toolchain.check_vllm(context.machine.vllm[0]) if is_serving else []
    if is_serving or is_training:
        problems += toolchain.check_compiler()
    if is_training:
        problems += toolchain.check_torch_build()
    toolchain.raise_problems(problems)
    toolchain.enable_cuda_13(inventory.usable)


def describe_gpu_use(stages: Sequence[AnyStage], context: RunContext, inventory: GpuInventory) -> list[str]:
    """Return a line for each layout and each excluded GPU. Raise BadInput if a stage does not fit, training first."""
    machine, gpus = context.machine, inventory.usable
    lines = [f"Left out: {clause}." for clause in inventory.excluded]
    if not gpus:
        if machine.gpu_gib is not None or context.models.list_served_models(list_roles(stages)):
            raise BadInput(_describe_missing_gpu(inventory))
        return lines
    # The unit of a training stage is one step, whose cost is the batch size.
    batch_sizes = [stage.get_unit_cost(context) for stage in stages if stage.trains]
    if batch_sizes and not machine.train_on_cpu:
        trainers = select_training_gpus(gpus, machine.gpu_gib, max(batch_sizes))
        unused = [gpu.label for gpu in gpus if gpu not in trainers]
        suffix = f"; left out: {', '.join(unused)}" if unused else ""
        lines.append(f"GPUs of train: {', '.join(str(gpu.index) for gpu in trainers)}{suffix}.")
    for group in group_stages(stages, context):
        if context.models.list_served_models(roles := list_roles(group)):
            layout = plan_layout(context.models, machine, roles, gpus)
            lines.append(f"GPUs of {', '.join(dict.fromkeys(stage.name for stage in group))}: {layout.describe()}.")
    return list(dict.fromkeys(lines))


def list_roles(stages: Sequence[AnyStage]) -> list[str]:
    called = {role for stage in stages for role in stage.roles}
    return [role for role in dict.fromkeys((*ROLES, "similarity", *sorted(called))) if role in called]


def _describe_missing_gpu(inventory: GpuInventory) -> str:
    if inventory.excluded:
        return f"this profile needs a GPU, and {'; '.join(inventory.excluded)}. Leave out --profile"
    return (
        "this profile needs a GPU and none is visible. Leave out --profile. "
        "In a container, check that the engine passes GPUs in (NVIDIA Container Toolkit)"
    )


def _may_use_gpu(stages: Sequence[AnyStage], context: RunContext) -> bool:
    """The similarity model uses a GPU only beside the kit's servers, so it does not count."""
    similarity = context.models.get_model("similarity")
    return any(model != similarity for stage in stages for model in stage.list_local_models(context))
