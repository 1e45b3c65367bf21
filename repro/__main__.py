"""The commands behind `nox -s reproduce`, `image`, `apptainer` and `submit`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option, Typer

from repro import apptainer as sif_files
from repro import cluster, runtimes
from repro.engine import ContainerEngine
from repro.launch import Runtime, create_launch, save_launch_profile
from repro.native import Native
from repro.sweeps import SweepLaunch, create_sweep_launch
from turnahead import load
from turnahead.api.options import define_run, select_largest_profile
from turnahead.api.planning import confirm_plan, confirm_start
from turnahead.cli.exits import run_command
from turnahead.cli.options import (
    RUN,
    GridAxes,
    ShardOption,
    StageNames,
    StrictCommand,
    UnequalSteps,
    Yes,
    add_shared_options,
)
from turnahead.errors import AGAIN, BadInput, StageFailed
from turnahead.pipeline.executor import group_steps
from turnahead.pipeline.host_requirements import check_hardware, list_checked_stages
from turnahead.pipeline.workflow import Workflow
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import build_workflow
from turnahead.workflows.sweep import list_steps

app = Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
RuntimeOption = Annotated[
    str | None, Option("--runtime", help="docker, podman, apptainer or native. Default: the first that works.")
]
Target = Annotated[str | None, Option("--target", help="cpu or cuda. Default: cuda where there is a GPU.")]
Base = Annotated[str | None, Option("--base", envvar="TURNAHEAD_BASE", help="Another Debian or Ubuntu base image.")]
Sif = Annotated[Path | None, Option("--sif", metavar="FILE", help="The Apptainer image.")]


def _resolve_target(name: str | None) -> str:
    if name not in (None, "cpu", "cuda"):
        raise BadInput("--target is cpu or cuda")
    return name or runtimes.get_default_target()


def _build_workflow(definition: RunDefinition, sweep: SweepLaunch | None) -> Workflow:
    return Workflow("sweep", list_steps(sweep.sweep.points)) if sweep else build_workflow(definition)


def _run_stages(
    runtime: Runtime, definition: RunDefinition, stages: Sequence[str], shard: str | None, sweep: SweepLaunch | None
) -> None:
    # Stages that share their servers share a container.
    steps = _build_workflow(definition, sweep).select_steps(stages)
    context = sweep.sweep.points[-1].run.context if sweep else definition.context
    groups = [[step.name for step in group] for group in group_steps(steps, context)]
    if runtime.name == "native":
        # Without a container only the download is kept apart, and one process loads PyTorch once for all the rest.
        groups = [[stage for stage in stages if stage == "prepare"], [stage for stage in stages if stage != "prepare"]]
    for group in filter(None, groups):
        status = runtime.run(create_launch(definition, group, shard, sweep))
        if status in (BadInput.status, StageFailed.status):
            raise Exit(status)
        if status:
            raise StageFailed(f"a stage was killed (status {status}), perhaps for memory. {AGAIN}")


@app.command(cls=StrictCommand)
@add_shared_options(*RUN)
def reproduce(
    options: Any,
    stage: StageNames = None,
    shard: ShardOption = None,
    grid: GridAxes = None,
    unequal_steps: UnequalSteps = False,
    yes: Yes = False,
    runtime: RuntimeOption = None,
    base: Base = None,
    sif: Sif = None,
) -> None:
    """Run each stage in its own container, and end with the verdict."""
    why = "as asked"
    if not options["profile"]:
        options["profile"], why = select_largest_profile()
    definition = define_run(options, verify=False)
    # These read the user's files, so a bad one shows before the image is built.
    sweep = create_sweep_launch(grid, unequal_steps, options)
    workflow = _build_workflow(definition, sweep)
    context = sweep.sweep.points[-1].run.context if sweep else definition.context
    selected = workflow.select_steps(stage)
    stages = [each.name for each in selected]
    only_downloads = stages == ["prepare"]
    gpus = (
        check_hardware(list_checked_stages(workflow, selected), context).usable
        if selected and not only_downloads
        else []
    )
    with ExitStack() as stack:
        chosen, because = runtimes.select_runtime(
            stack, runtime, runtimes.get_default_target(definition.machine), base, sif
        )
        if isinstance(chosen, Native):
            chosen.check_toolchain(gpus)
        line = f"Profile {definition.profile.name}: {why}. Runtime {chosen.name}: {because}."
        print(line, flush=True)
        if sweep and not stage:
            print(sweep.sweep.describe_cost(), flush=True)
            if definition.machine.gpu_gib and not yes:
                confirm_start()
        elif not (sweep or only_downloads):
            confirm_plan(definition, stage, ask=not yes)
        chosen.prepare_environment()
        _run_stages(chosen, definition, stages, shard, sweep)
    if "report" in stages and not sweep:
        verdict = load(definition.store.directory).verdict
        print(f"\n{line}\n{verdict.conclusion}")
        raise Exit(verdict.status)


@app.command(cls=StrictCommand)
def image(target: Target = None, base: Base = None) -> None:
    """Build the image, unless it is up to date."""
    with ExitStack() as stack:
        engine = ContainerEngine(stack, _resolve_target(target), base)
        engine.prepare_environment()
        print(engine.tag)


@app.command(cls=StrictCommand)
def apptainer(target: Target = None, base: Base = None, sif: Sif = None) -> None:
    """Convert the image to a SIF file."""
    path = (sif or sif_files.get_default_sif(_resolve_target(target))).absolute()
    sif_files.check_overwrite(path)
    with ExitStack() as stack:
        sif_files.convert_image(ContainerEngine(stack, _resolve_target(target), base), path)
    print(path)


@app.command(cls=StrictCommand)
@add_shared_options(*RUN)
def submit(
    options: Any,
    shards: Annotated[int, Option(min=1, max=1000, help="The jobs of each array.")] = 1,
    grid: GridAxes = None,
    unequal_steps: UnequalSteps = False,
    preset: Annotated[str | None, Option(metavar="NAME|FILE", help="tsubame4, or a TOML file.")] = None,
    scheduler: Annotated[str | None, Option(help="slurm or gridengine. Default: the one installed.")] = None,
    hours: Annotated[float | None, Option(help="The time limit of one job.")] = None,
    group: Annotated[str | None, Option(help="The account or group to charge.")] = None,
    option: Annotated[list[str] | None, Option(help="Passed to sbatch or qsub, as in --option=--gpus=4.")] = None,
    runtime: Annotated[str, Option(help="apptainer or native.")] = "apptainer",
    sif: Sif = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Write the scripts and print the commands.")] = False,
) -> None:
    """Download here, then submit the other stages as dependent jobs."""
    if not options["profile"]:
        raise BadInput("submit needs --profile, since a login node shows no GPU")
    definition = define_run(options, verify=False)
    directory, sweep = definition.store.directory, create_sweep_launch(grid, unequal_steps, options)
    if sweep:
        print(sweep.sweep.describe_cost(), flush=True)
    site = cluster.load_site(preset, {"scheduler": scheduler, "hours": hours}, option or (), group)
    site = cluster.add_resource_requests(site, definition.machine)
    target = "cuda" if definition.machine.gpu_gib else "cpu"
    arguments = [
        "--profile",
        str(save_launch_profile(definition)),
        "--out",
        str(directory),
        "--yes",
        "--runtime",
        runtime,
        *(sweep.arguments if sweep else []),
    ]
    if runtime == "apptainer":
        sif = (sif or sif_files.get_default_sif(target)).absolute()
        arguments += ["--sif", str(sif)]
    if not dry_run:
        with ExitStack() as stack:
            chosen, _ = runtimes.select_runtime(stack, runtime, target, None, sif)
            chosen.prepare_environment()
            _run_stages(chosen, definition, ["prepare"], None, sweep)
    os.umask(0o077)  # Slurm gives it to the jobs, and so to their logs.
    _, *after_prepare = _build_workflow(definition, sweep).steps
    arrays = {stage.name: shards if stage.can_shard else 0 for stage in after_prepare}
    cluster.submit_jobs(site, cluster.write_jobs(site, directory, arrays, arguments), dry_run)
    ending = f"see {directory / 'sweep.html'}" if sweep else f"turnahead check {directory / 'results.json'}"
    print(f"Scripts and logs: {directory / 'jobs'}. Progress: turnahead status {directory}. When it is done: {ending}")


if __name__ == "__main__":
    run_command(app)
