"""The four things that a rehearsal replaces: the weights, the rows, the sizes and the GPUs."""

import json
from pathlib import Path
from typing import Any

from rehearsal import rows
from testbed.hub import Hub
from testbed.mock_host import GpuModel
from turnahead.config.base import ROLES
from turnahead.config.settings import Profile
from turnahead.data.sources import PINNED, TASKS
from turnahead.digests import digest_file
from turnahead.system.gpus import Gpu

SIZES = {
    "goals.train_limit": 6,
    "goals.test_limit": 4,
    "trees.turns": 2,
    "trees.candidates": 4,
    "trees.followups": 2,
    "training.batch": 8,
    "training.max_steps": 6,
    "training.learning_rate": 2.5e-3,  # So that these few steps go as far as the paper's 1,600.
    "attacks.repeats": 1,
    "attacks.coa.streams": 1,
    "attacks.coa.iterations": 3,
    "attacks.actor.actors": 1,
    "attacks.actor.queries": 1,
    "looks.limit": 2,
    "looks.count": 1,
    "looks.repeats": 1,
    "helpfulness.limit": 4,
    "refusal.limit": 4,
    "judging.max_tokens": 64,
    "trees.attacker.max_tokens": 128,
    "trees.defender.max_tokens": 64,
    "attacks.coa.attacker.max_tokens": 128,
    "attacks.coa.defender.max_tokens": 64,
    "attacks.actor.attacker.max_tokens": 128,
    "attacks.actor.defender.max_tokens": 64,
    "helpfulness.defender.max_tokens": 64,
    "refusal.defender.max_tokens": 64,
    "machine.memory_gib": 0,
    "machine.disk_gib": 1,
}
_L4 = GpuModel("NVIDIA L4", 23_034, "8.9")
MOCK_GPUS = {"paper": [GpuModel()], "small": [_L4] * 2}
"""On one H100 the paper's models are time-shared."""
TWO_RANK_GPUS = [GpuModel("NVIDIA RTX A4000", 16_376, "8.6")] * 4
"""The attacker of `small` needs two of these, so they form two groups."""


def write_failing_vllm(directory: Path) -> str:
    """Return a directory for the PATH. `reproduce` then installs no vLLM, and a download that started a server would
    fail.
    """
    directory.mkdir()
    (directory / "vllm").write_text("#!/bin/sh\nexit 1\n")
    (directory / "vllm").chmod(0o755)
    return str(directory)


def publish_data(hub: Hub, address: str, directory: Path) -> dict[str, Any]:
    """Return the settings that accept these rows in place of the pinned ones."""
    for task, source in TASKS.items():
        rows.write_rows(task, directory / source.repository / source.file)
        hub.publish(source.repository, directory / source.repository, "dataset", gated=task == "gpqa")
    settings = {}
    for name, source in PINNED.items():
        repository, _, rest = source.url.partition("/datasets/")[2].partition("/resolve/")
        commit, _, file = rest.partition("/")
        path = rows.write_rows(
            name, directory / repository / file if repository else directory / "github" / source.path.name
        )
        settings[f"data.{name}"] = digest_file(path)
        if repository:
            hub.publish(repository, directory / repository, "dataset", commit=commit)
        else:
            hub.plain_files[path.name] = path
            settings[f"machine.mirrors.{name}"] = f"{address}/raw/{path.name}"
    return settings


def get_mock_gpu_settings() -> dict[str, Any]:
    """Not every CPU has bfloat16, and compiling would take longer than all that follows."""
    settings = {f"models.{role}.dtype": "float32" for role in ROLES}
    return settings | {"machine.train_on_cpu": True, "machine.vllm_options": ["--enforce-eager"]}


def get_real_gpu_settings(profile: Profile, gpus: list[Gpu]) -> dict[str, Any]:
    """The stated weights shrink with the GPU, so that a GPU that is too small for the real models can rehearse."""
    largest_gib = max(profile.machine.weights_gib.values())
    scale = min(1.0, max(0.01, min(gpu.gib for gpu in gpus) - 10) / largest_gib)
    weights = {name: gib * scale for name, gib in profile.machine.weights_gib.items()}
    return {"machine.gpu_gib": 4, "machine.weights_gib": weights}


def format_options(settings: dict[str, Any]) -> list[str]:
    def format_toml(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {format_toml(item)}" for key, item in value.items()) + "}"
        return json.dumps(value)

    return [word for key, value in settings.items() for word in ("--set", f"{key}={format_toml(value)}")]
