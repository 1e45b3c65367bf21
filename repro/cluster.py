"""Submit a run to Slurm or Grid Engine as dependent array jobs, sharded by goal."""

import math
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jinja2 import Environment, StrictUndefined
from pydantic import ValidationError

from repro.launch import CHECKOUT
from turnahead.config.base import Positive, Settings
from turnahead.config.machine import Machine
from turnahead.errors import BadInput
from turnahead.store import records
from turnahead.system.files import open_atomic, read_text
from turnahead.system.log import get_logger
from turnahead.system.schedulers import SUBMITTED_FILE

logger = get_logger(__name__)

MAX_CONTINUATIONS = 50
_MEMORY_TO_SPARE = 1.25
"""A profile states the least memory that it runs in, and a job that passes its request is killed."""


class ClusterSite(Settings):
    scheduler: Literal["slurm", "gridengine"]
    hours: Positive = 24
    options: tuple[str, ...] = ()
    """Passed to sbatch or qsub."""
    needs_group: bool = False


def load_site(
    preset: str | None, provided: dict[str, object], options: Sequence[str], group: str | None
) -> ClusterSite:
    table: dict[str, object] = {}
    try:
        if preset:
            shipped = CHECKOUT / "repro" / "presets" / f"{preset}.toml"
            table = tomllib.loads(read_text(shipped if shipped.is_file() else Path(preset)))
        if not (table.get("scheduler") or provided["scheduler"]):
            provided["scheduler"] = "slurm" if shutil.which("sbatch") else "gridengine"
        site = ClusterSite.model_validate(table | {key: value for key, value in provided.items() if value is not None})
        words = [word for option in options for word in shlex.split(option)]
    except ValidationError as error:
        raise BadInput("; ".join(f"{item['loc'][0]}: {item['msg']}" for item in error.errors())) from None
    except ValueError as error:
        raise BadInput(f"the preset or an --option cannot be read: {error}") from None
    if site.needs_group and not group:
        raise BadInput(f"the {preset} preset needs --group")
    account = ["--account" if site.scheduler == "slurm" else "-g", group] if group else []
    return site.model_copy(update={"options": (*account, *site.options, *words)})


def add_resource_requests(site: ClusterSite, machine: Machine) -> ClusterSite:
    """Slurm gives a job one core, little memory and no GPU unless it is asked. The user's own request stands.

    Grid Engine's names for these differ from site to site, so there they come from the preset.
    """
    if site.scheduler != "slurm":
        return site

    def is_requested(*beginnings: str) -> bool:
        return any(option.startswith(beginnings) for option in site.options)

    requests = []
    # Each GPU has a vLLM worker or a training process, which needs cores and memory of its own.
    has_gpus = machine.gpu_gib or is_requested("--gpus", "--gres=gpu", "-G")
    if not is_requested("--cpus-per", "-c"):
        requests.append(f"--cpus-per-{'gpu' if has_gpus else 'task'}={machine.cores}")
    if machine.memory_gib and not is_requested("--mem=", "--mem-per") and "--mem" not in site.options:
        memory_mib = math.ceil(machine.memory_gib * _MEMORY_TO_SPARE * 1024)
        requests.append(f"--mem{'-per-gpu' if has_gpus else ''}={memory_mib}M")
    if machine.gpu_gib and not is_requested("--gpus", "--gres", "-G"):
        requests.append("--gres=gpu:1")
    return site.model_copy(update={"options": (*requests, *site.options)})


@dataclass(frozen=True)
class ClusterJob:
    name: str
    script: Path
    shards: int
    """0 for a job that is not an array."""


def write_jobs(site: ClusterSite, out: Path, stages: Mapping[str, int], arguments: Sequence[str]) -> list[ClusterJob]:
    """`stages` gives each stage's shards."""
    environment = Environment(undefined=StrictUndefined, keep_trailing_newline=True)
    environment.filters["quote"] = lambda word: shlex.quote(str(word))
    template = environment.from_string((CHECKOUT / "containers" / "job.sh.jinja").read_text())
    limit = round(site.hours * 3600)
    grace = max(10, min(300, limit // 10))
    jobs = []
    for stage, shards in stages.items():
        job = ClusterJob(f"turnahead-{stage}", out / "jobs" / f"{stage}.sh", shards)
        for counter in job.script.parent.glob(f"{stage}.count.*"):
            counter.unlink()
        text = template.render(
            checkout=CHECKOUT,
            command=[sys.executable, "-m", "repro", "reproduce", *arguments, "--stage", stage],
            shards=job.shards,
            seconds=max(1, limit - 2 * grace),
            grace=grace,
            counter=job.script.with_suffix(".count"),
            max_continuations=MAX_CONTINUATIONS,
            scheduler=site.scheduler,
        )
        with open_atomic(job.script) as file:
            file.write(text.encode())
        jobs.append(job)
    return jobs


def build_submit_command(site: ClusterSite, job: ClusterJob, after: str | None) -> list[str]:
    """Return the command that submits a job from its directory. The script has no directive that could be injected."""
    minutes, seconds = divmod(round(site.hours * 3600), 60)
    time = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if site.scheduler == "slurm":
        words = ["sbatch", "--parsable", "--job-name", job.name, "--time", time, "--requeue", "--open-mode=append"]
        words += ["--output", "%x-%A-%a.log" if job.shards else "%x-%j.log"]
        if job.shards:
            words.append(f"--array=1-{job.shards}")
        if after:
            words += [f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"]
        return [*words, *site.options, job.script.name]
    # The site's options come first: TSUBAME's qsub wants -g before the others.
    words = ["qsub", *site.options, "-terse", "-N", job.name, "-l", f"h_rt={time}", "-r", "y", "-cwd", "-V", "-j", "y"]
    words += ["-S", "/bin/bash", "-C", ""]
    if job.shards:
        words += ["-t", f"1-{job.shards}"]
    if after:
        words += ["-hold_jid", after]
    return [*words, job.script.name]


def submit_jobs(site: ClusterSite, jobs: Sequence[ClusterJob], dry_run: bool) -> list[str]:
    """Submit each job to follow the one before. Returns their ids."""
    ids: list[str] = []
    for job in jobs:
        command = build_submit_command(site, job, ids[-1] if ids else None)
        if dry_run:
            print(shlex.join(command))
            ids.append(job.name)
            continue
        if not shutil.which(command[0]):
            raise BadInput(f"{command[0]} is not on the PATH: submit from a login node")
        answer = subprocess.run(command, cwd=job.script.parent, capture_output=True, text=True, check=False)
        if answer.returncode or not (result := re.search(r"^\d+", answer.stdout, re.MULTILINE)):
            if ids:
                subprocess.run(["scancel" if site.scheduler == "slurm" else "qdel", *ids], check=False)
            raise BadInput(f"{command[0]} refused {job.name}: {(answer.stderr or answer.stdout).strip()}")
        ids.append(result[0])
        logger.info(f"submitted {job.name} as job {result[0]}" + (f", in {job.shards} shards" if job.shards else ""))
    if not dry_run:
        submitted = {"scheduler": site.scheduler, "jobs": {id_: job.name for id_, job in zip(ids, jobs, strict=True)}}
        records.save_record(jobs[0].script.parent.parent / SUBMITTED_FILE, submitted)
    return ids
