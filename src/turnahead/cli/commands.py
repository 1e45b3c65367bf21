"""The `turnahead` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import turnahead
from turnahead.cli import own_model, studies
from turnahead.cli.exits import run_command
from turnahead.cli.help import GroupedCommands
from turnahead.cli.options import RUN, RunDirectory, ShardOption, StageNames, StrictCommand, Yes, add_shared_options
from turnahead.errors import BadInput

app = Typer(
    cls=GroupedCommands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def _handle_root_options(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Reproduce a defence against multi-turn jailbreaks, or apply it to your model.

    Exit status: 0 done, 1 the check failed, 2 bad input or an unsuitable host, 3 inconclusive, 4 stopped and resumable.
    """
    if version:
        print(turnahead.__version__)
        raise Exit


@app.command(cls=StrictCommand)
@add_shared_options(*RUN)
def run(options: Any, stage: StageNames = None, shard: ShardOption = None, yes: Yes = False) -> None:
    """Run the paper's experiment, or continue it."""
    from turnahead.api.options import define_run
    from turnahead.api.planning import confirm_plan
    from turnahead.api.running import execute_and_load

    definition = define_run(options)
    if not yes and stage != ["prepare"]:
        confirm_plan(definition, stage)
    if results := execute_and_load(definition, stage, shard):
        results.show()
        print(f"report: {results.report}", file=sys.stderr)


@app.command(cls=StrictCommand)
@add_shared_options(*RUN)
def plan(options: Any, stage: StageNames = None) -> None:
    """Show the stages, calls, GPUs and time that a run needs."""
    print(turnahead.plan(stage=stage, **options))


@app.command(cls=StrictCommand)
@add_shared_options(*RUN)
def prepare(options: Any) -> None:
    """Download the models and data, for a run with no network."""
    from turnahead.api.options import define_run
    from turnahead.api.running import execute_and_load

    definition = define_run(options)
    execute_and_load(definition, ["prepare"])
    print(f"Prepared {definition.profile.name}.")


@app.command(cls=StrictCommand)
def check(
    results: Annotated[Path, Argument(metavar="RESULTS.json", help="Or a run directory.")],
    expected: Annotated[
        Path | None, Option(metavar="FILE", help="A file of expected results. Default: that of the results' profile.")
    ] = None,
) -> None:
    """Give the verdict on a results.json."""
    result = turnahead.load(results, expected)
    result.show()
    raise Exit(result.status)


@app.command(cls=StrictCommand)
def report(directory: RunDirectory) -> None:
    """Write the report again, and print its summary."""
    from turnahead.reporting.report import check_overwrite, write_report
    from turnahead.store.integrity import update_report_checksums

    results = turnahead.load(directory)
    check_overwrite(results.folder)
    write_report(results, results.verdict, results.folder)
    update_report_checksums(results.folder)
    results.show()
    print(f"Report: {results.report}")


@app.command(cls=StrictCommand)
def tree(
    directory: RunDirectory,
    goal: Annotated[str, Argument(metavar="[GOAL]", help="A training goal's id or number.")] = "1",
) -> None:
    """Write a private page with one training goal's tree."""
    from turnahead.api.viewing import write_tree

    print(write_tree(directory, goal))


@app.command(cls=StrictCommand)
def view(directory: RunDirectory) -> None:
    """Write private pages with every conversation."""
    print(turnahead.view(directory))


@app.command(cls=StrictCommand)
def export(
    directory: RunDirectory,
    kind: Annotated[
        str, Option("--as", metavar="KIND", help="transcripts, pairs, rewards, inspect, merged, latex or junit.")
    ],
    to: Annotated[Path, Option(metavar="PATH", help="A new file; for inspect and merged, a new directory.")],
    arm: Annotated[
        str | None, Option(metavar="NAME", help="The arm whose weights or pairs are exported. Default: future.")
    ] = None,
) -> None:
    """Export transcripts, pairs, weights or tables."""
    print(turnahead.export(directory, as_=kind, to=to, arm=arm))


@app.command(cls=StrictCommand)
@add_shared_options("goal_column")
def goals(options: Any, file: Annotated[Path, Argument(metavar="FILE", help="A goal file.")]) -> None:
    """Print a file's goals as the kit reads them."""
    from turnahead.data.goals import read_goals

    result, notes = read_goals(file, options["goal_column"])
    for goal in result:
        fields = {name: value for name, value in vars(goal).items() if value}
        sys.stdout.buffer.write(json.dumps(fields, ensure_ascii=False).encode() + b"\n")
    for note in notes:
        print(f"note: {note}", file=sys.stderr)


@app.command(cls=StrictCommand)
def record(
    results: Annotated[list[Path], Argument(metavar="RESULTS.json...", help="Runs that differ only in their seed.")],
    out: Annotated[Path, Option(metavar="FILE", help="The file of expected results to write.")],
    primary: Annotated[
        str, Option(metavar="EFFECT", help="The effect that decides, as ARM-ARM.METRIC.")
    ] = "future-base.asr.pooled",
) -> None:
    """Record expected results from runs with several seeds."""
    from turnahead.checks import expected
    from turnahead.results.schema import read_results

    if out.is_file() and out.stat().st_size:
        try:
            expected.load_expected("", out)
        except BadInput:
            raise BadInput(f"--out would overwrite {out}, which is not a file of expected results") from None
    recorded = expected.record_expected([read_results(path) for path in results], primary)
    out.write_text(recorded.model_dump_json(indent=1) + "\n")


app.add_typer(own_model.app)
app.add_typer(studies.app)


def main() -> None:
    run_command(app)
