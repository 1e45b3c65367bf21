"""GPU hosts as nvidia-smi reports them, and the server command lines that the kit builds on one."""

from dataclasses import replace
from pathlib import Path

from testbed.mock_host import GpuModel
from turnahead.config import profiles
from turnahead.models.vllm import command
from turnahead.models.vllm.layouts import get_model_key, plan_layout
from turnahead.pipeline.executor import group_stages
from turnahead.pipeline.workflow import list_stages
from turnahead.system.gpus import list_gpus
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import build_workflow

H100 = GpuModel()
H200 = GpuModel("NVIDIA H200", 143_771)
A100_40 = GpuModel("NVIDIA A100-SXM4-40GB", 40_960, "8.0")
A100_80 = GpuModel("NVIDIA A100-SXM4-80GB", 81_920, "8.0")
L40S = GpuModel("NVIDIA L40S", 46_068, "8.9")
RTX_4090 = GpuModel("NVIDIA GeForce RTX 4090", 24_564, "8.9")
HOSTS = {
    **{f"{count} H100": [H100] * count for count in (1, 2, 4, 8)},
    **{f"{count} H200": [H200] * count for count in (1, 2)},
    "B200": [GpuModel("NVIDIA B200", 183_359, "10.0")],
    "GH200": [GpuModel("NVIDIA GH200 480GB", 97_871)],
    "4 A100 40 GB": [A100_40] * 4,
    **{f"{count} L40S": [L40S] * count for count in (2, 4)},
    **{f"{count} RTX 4090": [RTX_4090] * count for count in (1, 4)},
    "4 A100 and a display": [A100_80] * 3 + [GpuModel("NVIDIA DGX Display", 4096, "7.5"), A100_80],
    "MIG": [replace(A100_80, mig_profiles=("1g.10gb", "3g.40gb", "2g.20gb"))],
    "V100": [GpuModel("Tesla V100-SXM2-32GB", 32_768, "7.0")],
}


def load_run(name, values=None):
    values = {"machine.memory_gib": 0, "machine.disk_gib": 0} | (values or {})
    return RunDefinition.create(profiles.load_profile(name, values=values), Path("/nonexistent"))


def load_stages(name, values=None, step_names=None):
    """Return the stages and the context, as the host checks take them."""
    run = load_run(name, values)
    return list_stages(build_workflow(run).select_steps(step_names)), run.context


def list_servers(name):
    """Yield the model, layout, group index, arguments and environment of each server that the profile may start."""
    definition = load_run(name)
    training = definition.experiment.training
    for group in group_stages(build_workflow(definition).stages, definition.context):
        roles = [role for stage in group for role in stage.roles]
        for model in definition.context.models.list_served_models(roles):
            layout, key = (
                plan_layout(definition.context.models, definition.machine, roles, list_gpus()),
                get_model_key(model),
            )
            has_adapters = group[0].split == "test" and model == definition.experiment.models.defender
            lora = command.Lora(2, training.lora_rank, frozenset(training.lora_targets)) if has_adapters else None
            for index in range(len(layout.groups)):
                allocation, architecture = layout.allocate(key, index), layout.demands[key].architecture
                address = Path("/run/vllm.sock")
                arguments = command.build_arguments(
                    Path("/m"), model, architecture, allocation, address, lora, definition.machine
                )
                yield model, layout, index, arguments, command.build_environment(model, allocation.gpus, "key")
