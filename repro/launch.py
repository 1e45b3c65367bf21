"""What a stage needs from its runtime: arguments, mounts, variables, GPUs and network."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from repro.sweeps import SweepLaunch
from turnahead.config import profiles
from turnahead.config.machine import Machine
from turnahead.config.plugins import is_task_file
from turnahead.digests import digest
from turnahead.errors import BadInput
from turnahead.store import directory
from turnahead.system import host
from turnahead.system.gpus import list_gpus
from turnahead.system.source import COMMIT_VARIABLE, find_commit
from turnahead.workflows.definition import RunDefinition

CHECKOUT = Path(__file__).parent.parent
_CERTIFICATES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_FOR_DOWNLOADS = ("HF_", *PROXY_VARIABLES)
_OURS = ("HF_HOME", "HF_HUB_CACHE")


@dataclass(frozen=True)
class Launch:
    arguments: list[str]
    """Of the `turnahead` command."""
    mounts: dict[Path, bool]
    """Whether each path is writable. A path is the same inside and outside."""
    environment: dict[str, str]
    """It may hold tokens, so it never goes on a command line."""
    gpus: list[str]
    network: bool


class Runtime(Protocol):
    name: str

    def prepare_environment(self) -> None:
        """Build or install what is missing."""

    def run(self, launch: Launch) -> int: ...


def save_launch_profile(definition: RunDefinition) -> Path:
    """Write the profile into the run directory, so that every stage and job reads the same settings."""
    profile = definition.get_portable_profile()
    directory.claim_directory(definition.store.directory)
    path = definition.store.directory / "launch" / f"{digest(profile)}.json"
    profiles.save_profile(profile, path)
    return path


def create_launch(
    definition: RunDefinition, stages: Sequence[str], shard: str | None = None, sweep: SweepLaunch | None = None
) -> Launch:
    """With `sweep`, `definition` has the settings that its points share."""
    arguments = [
        *(["sweep", *sweep.arguments] if sweep else ["run"]),
        "--profile",
        str(save_launch_profile(definition)),
        "--out",
        str(definition.store.directory),
        "--yes",
    ]
    for stage in stages:
        arguments += ["--stage", stage]
    if definition.resume:
        arguments.append("--resume")
    if shard:
        arguments += ["--shard", shard]
    downloads = "prepare" in stages
    reports = any(stage.startswith("train") for stage in stages) and bool(
        set(definition.machine.report_to) - {"tensorboard"}
    )
    network = downloads or reports or bool(definition.machine.endpoints)
    environment = _build_environment(definition.machine, downloads, network)
    runs = [point.run for point in sweep.sweep.points] if sweep else [definition]
    mounts = {path: False for run in runs for path in _list_input_paths(run, environment)}
    mounts |= {host.get_cache_directory(): True, host.get_hub_cache_directory(): True, definition.store.directory: True}
    # Downloads are made on login nodes, where there may be an nvidia-smi and no driver.
    gpus = [] if list(stages) == ["prepare"] else list_gpus(definition.machine.cpu_only)
    return Launch(arguments, mounts, environment, [gpu.uuid for gpu in gpus], network)


def _build_environment(machine: Machine, downloads: bool, network: bool) -> dict[str, str]:
    home = (
        host.get_cache_directory() / "turnahead" / "home"
    )  # Compiled kernels go there, and are worth keeping between runs.
    home.mkdir(parents=True, exist_ok=True)
    host.get_hub_cache_directory().mkdir(parents=True, exist_ok=True)
    environment = {
        "HF_HOME": str(host.get_cache_directory()),
        "HF_HUB_CACHE": str(host.get_hub_cache_directory()),
        "HOME": str(home),
        COMMIT_VARIABLE: find_commit(),
    }
    environment |= {"USER": "turnahead", "HF_HUB_OFFLINE": "0" if downloads else "1"}
    expected = ["TURNAHEAD_DEBUG", *(endpoint.key_env for endpoint in machine.endpoints.values())]
    if network:
        expected += _CERTIFICATES
    for name, value in os.environ.items():
        is_for_downloads = name.upper().startswith(_FOR_DOWNLOADS) and name not in _OURS
        is_for_reports = name.startswith(tuple(f"{service.upper()}_" for service in machine.report_to))
        if name in expected or is_for_reports or (downloads and is_for_downloads):
            environment[name] = value
    return environment


def _list_input_paths(definition: RunDefinition, environment: dict[str, str]) -> list[Path]:
    """Return the user's files and directories that the stages read."""
    experiment = definition.experiment
    names = [experiment.goals.train, experiment.goals.test, experiment.prompts, experiment.rubric, experiment.dialogues]
    names += [*experiment.looks.goals, experiment.attacks.replay.file]
    names += [str(Path(task).parent) for task in experiment.helpfulness.tasks if is_task_file(task)]
    names += [*definition.context.models.list_names(), *experiment.adapter_directories.values()]
    names += [environment.get(name) for name in _CERTIFICATES]
    # With its directory, since a module may import its neighbours.
    names += [str(Path(reference).parent) for reference in definition.context.plugins.references.values()]
    paths = [Path(name) for name in names if name and name.startswith("/")]
    if missing := [path for path in paths if not path.exists()]:
        raise BadInput(f"{missing[0]} does not exist")
    return paths
