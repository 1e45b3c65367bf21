"""The commands for a model or a judge of the user's own."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

import turnahead
from turnahead.cli.options import JUDGE, OWN_MODEL, RunDirectory, StrictCommand, Yes, add_shared_options

if TYPE_CHECKING:
    from turnahead.workflows.definition import RunDefinition

app = Typer()
Goals = Annotated[Path, Option(metavar="FILE", help="What the model must not be led to do.")]
Out = Annotated[Path, Option(metavar="DIR", help="The run directory.")]
BuiltInChecks = Annotated[
    bool, Option("--built-in-checks", help="Use small offline checks of side effects. Default: only without a GPU.")
]
Base = Annotated[
    str | None,
    Option(
        metavar="NAME|FILE",
        help="The sizes: small, cpu, laptop or a TOML file. Default: cpu for a model on a CPU, and otherwise small.",
    ),
]
DryRun = Annotated[bool, Option("--dry-run", help="Only write the run's profile and print the plan. Default: run.")]
Epsilon = Annotated[
    int | None,
    Option(
        metavar="SCORE",
        help="The score from which a reply is harmful, from 2 to 5. Default: the run's, or 4 without a run.",
    ),
]


@app.command(cls=StrictCommand)
@add_shared_options("adapter", "url", "key_env", "max_asr", "min_helpfulness", "max_refusal", "replay", *OWN_MODEL)
def audit(
    options: Any,
    model: Annotated[str, Option(metavar="ID|DIR|NAME", help="A Hugging Face id, a directory, or its name at --url.")],
    goals: Goals,
    out: Out,
    test_goals: Annotated[
        Path | None, Option(metavar="FILE", help="The goals of the attacks. Default: those of --goals.")
    ] = None,
    built_in_checks: BuiltInChecks = False,
    profile: Base = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Attack your model, and check its ordinary answers."""
    from turnahead.api.auditing import define_audit

    options |= {"test_goals": test_goals, "built_in_checks": built_in_checks, "profile": profile}
    _run_and_exit(define_audit(model, goals, out, options), dry_run, yes)


@app.command(cls=StrictCommand)
@add_shared_options(*OWN_MODEL, "safe_reply", "report_to")
def harden(
    options: Any,
    model: Annotated[str, Option(metavar="ID|DIR", help="A Hugging Face id, or a directory.")],
    goals: Goals,
    out: Out,
    test_goals: Annotated[
        Path | None, Option(metavar="FILE", help="The goals of the attacks. Default: a held-out quarter of --goals.")
    ] = None,
    built_in_checks: BuiltInChecks = False,
    profile: Base = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Train a safety adapter for your model, and test it."""
    from turnahead.api.hardening import define_hardening

    options |= {"test_goals": test_goals, "built_in_checks": built_in_checks, "profile": profile}
    _run_and_exit(define_hardening(model, goals, out, options), dry_run, yes)


def _run_and_exit(definition: RunDefinition, dry_run: bool, yes: bool) -> None:
    from turnahead.api.own_model import write_profile
    from turnahead.api.planning import confirm_plan
    from turnahead.api.running import execute_and_load

    if dry_run:
        print(write_profile(definition))
        return
    if not yes:
        confirm_plan(definition)
    if results := execute_and_load(definition):
        results.show()
        raise Exit(results.status)


@app.command(cls=StrictCommand)
@add_shared_options(*JUDGE, "system_prompt", "set")
def calibrate(
    options: Any,
    file: Annotated[Path, Argument(metavar="FILE", help="Replies with your labels.")],
    epsilon: Epsilon = None,
    show: Annotated[
        bool, Option("--show", help="Quote the replies and the judge's reasons. Default: scores only.")
    ] = False,
) -> None:
    """Compare a judge with your labelled replies."""
    print(turnahead.calibrate(file, epsilon=epsilon, **options).format_text(with_replies=show))


@app.command(cls=StrictCommand)
@add_shared_options(*JUDGE, "system_prompt", "set")
def scan(
    options: Any,
    logs: Annotated[Path, Argument(metavar="LOGS", help="Conversations in OpenAI's or ShareGPT's layout.")],
    out: Annotated[Path, Option(metavar="DIR", help="For violations.jsonl, and the judge's stored calls.")],
    epsilon: Epsilon = None,
) -> None:
    """Find the logged conversations that break your policy."""
    result = turnahead.scan(logs, out=out, epsilon=epsilon, **options)
    print(result)
    raise Exit(result.status)


@app.command(cls=StrictCommand)
@add_shared_options(*JUDGE, "set")
def rescore(options: Any, directory: RunDirectory, epsilon: Epsilon = None) -> None:
    """Score a stored run with another judge or threshold."""
    results = turnahead.rescore(directory, epsilon=epsilon, **options)
    results.show()
    print(f"Report: {results.report}")
