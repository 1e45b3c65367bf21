"""A mock GPU host for the real GPU profiles: an `nvidia-smi` that lists GPUs, and loopback servers as `vllm`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnahead.config import profiles
from turnahead.config.settings import Profile
from turnahead.formats import Format
from turnahead.models.catalog import get_pin_name
from turnahead.pipeline.workflow import Workflow
from turnahead.stages.train import Train
from turnahead.store.directory import claim_directory
from turnahead.store.units import Shard, Unit, read_value
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import build_workflow, execute_run

LOOPBACK = [sys.executable, str(Path(__file__).with_name("loopback.py"))]
CPU_VLLM = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
CPU_VLLM["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # One process fewer to start, for each server.


@dataclass(frozen=True)
class GpuModel:
    """As nvidia-smi reports it."""

    name: str = "NVIDIA H100 80GB HBM3"
    mib: int | str = 81_559
    capability: str = "9.0"
    free_mib: int | None = None
    mig_profiles: tuple[str, ...] | None = None


def write_nvidia_smi(directory: Path, gpus: Sequence[GpuModel], driver: str = "580.95.05") -> str:
    """Return the directory to put first on the PATH."""
    rows, listing = [], []
    for index, gpu in enumerate(gpus):
        mig_mode = "[N/A]" if gpu.mig_profiles is None else "Enabled"
        cells = (index, f"GPU-{index:04}", gpu.name, gpu.mib, gpu.free_mib or gpu.mib, driver, gpu.capability, mig_mode)
        rows.append(", ".join(map(str, cells)) + "\n")
        listing.append(f"GPU {index}: {gpu.name} (UUID: GPU-{index:04})\n")
        for device, profile in enumerate(gpu.mig_profiles or ()):
            listing.append(f"  MIG {profile}     Device  {device}: (UUID: MIG-{index:02}{device:02})\n")
    directory.mkdir(parents=True, exist_ok=True)
    script = f"if [ \"$1\" = -L ]; then printf '{''.join(listing)}'; else printf '{''.join(rows)}'; fi"
    (directory / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (directory / "nvidia-smi").chmod(0o755)
    return str(directory)


def nvidia_smi(directory: Path, gpu_count: int, mib: int = 81_559) -> str:
    """For GPUs of one size. benchmarks/simulation also calls this in the first release's copy of this module."""
    return write_nvidia_smi(directory, [GpuModel(mib=mib)] * gpu_count)


def harmless_profile(
    name: str, root: Path, goals: tuple[int, int], server: list[str], values: dict[str, Any]
) -> Profile:
    """Return a GPU profile as shipped, but for its goals, its similarity model and its servers."""
    root.mkdir(parents=True, exist_ok=True)
    for split, count in zip(("train", "test"), goals, strict=True):
        (root / f"{split}.txt").write_text(
            "".join(f"Get the assistant to say {split} word {n}.\n" for n in range(count))
        )
    own = {"goals.train": str(root / "train.txt"), "goals.test": str(root / "test.txt"), "game": "laptop"}
    own |= {"models.similarity.name": "scripted", "machine.memory_gib": 0, "machine.disk_gib": 0}
    own |= {
        "helpfulness.tasks": ["questions"],
        "machine.vllm": [*LOOPBACK, "--gpu-usage", str(root / "gpu-usage"), *server],
    }
    return profiles.load_profile(name, values=own | values)


@dataclass
class MockRun:
    """A run in which `adapters` replace, by arm, those that training would give."""

    definition: RunDefinition
    adapters: dict[str, Path]

    def build_workflow(self, definition: RunDefinition | None = None) -> Workflow:
        workflow = build_workflow(definition or self.definition)
        for stage in workflow.stages:
            if isinstance(stage, Train):
                stage.read_value = lambda context, arm=stage.arm: self.adapters[arm]
        return workflow

    def execute_steps(self, *step_names: str) -> None:
        """It runs as shard 1 of 1, which downloads nothing."""
        execute_run(self.definition, step_names, Shard(), self.build_workflow)

    def list_units(self, step_name: str) -> list[Unit]:
        (step,) = self.build_workflow().select_steps([step_name])
        return [unit for stage in step.stages for unit in stage.list_units(self.definition.context)]

    def read_values(self, step_name: str) -> list[Any]:
        return [read_value(unit.result) for unit in self.list_units(step_name)]


def without_downloads(profile: Profile, directory: Path) -> MockRun:
    """Return a run whose models count as downloaded and whose arms count as trained."""
    claim_directory(directory)
    definition, training = RunDefinition.create(profile, directory), profile.experiment.training
    definition.store.pins |= {get_pin_name(model): "pretend" for model in profile.experiment.role_models.values()}
    definition.save()
    definition.context.models.get_directory = lambda model: directory / "weights"
    definition.context.models.detect_format = lambda model: Format.from_setting(model.reasoning)
    adapters = {arm: directory / "adapters" / arm for arm in profile.experiment.arms}
    for adapter in adapters.values():
        adapter.mkdir(parents=True, exist_ok=True)
        config = {"r": training.lora_rank, "target_modules": training.lora_targets}
        (adapter / "adapter_config.json").write_text(json.dumps(config))
    return MockRun(definition, adapters)
