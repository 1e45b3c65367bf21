"""The commands for several runs, and for a run in progress or on another machine."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import turnahead
from turnahead.cli.options import (
    RUN,
    GridAxes,
    RunDirectory,
    ShardOption,
    StageNames,
    StrictCommand,
    UnequalSteps,
    Yes,
    add_shared_options,
)

app = Typer()


@app.command(cls=StrictCommand)
@add_shared_options(*RUN)
def sweep(
    options: Any,
    grid: GridAxes = None,
    unequal_steps: UnequalSteps = False,
    stage: StageNames = None,
    shard: ShardOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the cost. Default: run.")] = False,
    yes: Yes = False,
) -> None:
    """Run a grid of settings, and tabulate it."""
    from turnahead.api.planning import confirm_start
    from turnahead.api.sweeping import define_sweep

    definition = define_sweep(grid or [], options)
    if not stage or dry_run:
        print(define_sweep(grid or [], options, verify=False).describe_cost(), flush=True)
    if dry_run:
        return
    if not yes and definition.points[0].run.machine.gpu_gib:
        confirm_start()
    if table := definition.execute(stage, shard, equal_steps=not unequal_steps):
        print(table)
        print(f"sweep.csv, sweep.tex and sweep.html are in {definition.directory}", file=sys.stderr)


@app.command(cls=StrictCommand)
def compare(
    runs: Annotated[list[Path], Argument(metavar="DIR DIR...", help="Or results.json files.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write compare.csv, .tex and .html there. Default: only print.")
    ] = None,
) -> None:
    """Compare runs, with paired differences.

    A single directory is compared with its earlier runs.
    """
    print(turnahead.compare(*runs, out=out))


@app.command(cls=StrictCommand)
def status(directory: RunDirectory) -> None:
    """Show a run's state, its cost and its last error."""
    print(turnahead.status(directory))


@app.command(cls=StrictCommand)
def verify(directory: RunDirectory) -> None:
    """Recompute the results from the journal."""
    verification = turnahead.verify(directory)
    print(verification)
    raise Exit(verification.status)
