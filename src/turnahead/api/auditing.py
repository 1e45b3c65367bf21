"""`audit`: attack the user's model as it is, and run the side-effect checks. Nothing is trained."""

from pathlib import Path
from typing import Any, Literal, Unpack, overload

from turnahead.api.options import FileName, reject_unknown_options
from turnahead.api.own_model import OwnModelOptions, define_own_model_run, run_or_plan
from turnahead.api.planning import Plan
from turnahead.api.run_results import RunResults
from turnahead.errors import BadInput
from turnahead.workflows.definition import RunDefinition


class AuditOptions(OwnModelOptions, total=False):
    adapter: FileName | None
    url: str | None
    key_env: str | None
    max_asr: float | None
    min_helpfulness: float | None
    max_refusal: float | None
    replay: FileName | None


@overload
def audit(
    *, model: FileName, goals: FileName, out: FileName, dry_run: Literal[False] = False, **options: Unpack[AuditOptions]
) -> RunResults: ...


@overload
def audit(
    *, model: FileName, goals: FileName, out: FileName, dry_run: Literal[True], **options: Unpack[AuditOptions]
) -> Plan: ...


def audit(
    *, model: FileName, goals: FileName, out: FileName, dry_run: bool = False, **options: Unpack[AuditOptions]
) -> RunResults | Plan:
    """Measure how breakable a model is. The keywords are the options of `turnahead audit`."""
    definition = define_audit(str(model), Path(goals), Path(out), options)
    return run_or_plan(definition, dry_run)


def define_audit(model: str, goals: Path, out: Path, options: AuditOptions) -> RunDefinition:
    reject_unknown_options(options, AuditOptions)
    purpose: dict[str, Any] = {"name": "audit", "arms": [], "gate": None, "goals.test": str(goals.absolute())}
    for name in ("max_asr", "min_helpfulness", "max_refusal"):
        if (limit := dict(options).get(name)) is not None:
            purpose[f"audit.{name}"] = limit
    if adapter := options.get("adapter"):
        purpose["adapters.adapter"] = str(Path(adapter).absolute())
    if replay := options.get("replay"):
        purpose["attacks.replay.file"] = str(Path(replay).absolute())
    if url := options.get("url"):
        purpose |= {"machine.endpoints.defender.url": url, "machine.endpoints.defender.key_env": options.get("key_env")}
    elif options.get("key_env"):
        raise BadInput("--key-env needs --url")
    return define_own_model_run(model, goals, out, options, purpose, defaults={"audit.max_asr": None})
