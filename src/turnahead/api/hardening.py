"""`harden`: train the user's model, and hand over its adapter behind the gate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from turnahead.api.options import FileName, reject_unknown_options
from turnahead.api.own_model import OwnModelOptions, define_own_model_run, run_or_plan
from turnahead.api.planning import Plan
from turnahead.api.run_results import RunResults
from turnahead.errors import BadInput
from turnahead.workflows.definition import RunDefinition

HARDENING = {"arms": ["future"], "gate.margin": 5.0, "goals.test": "held-out"}


class HardenOptions(OwnModelOptions, total=False):
    safe_reply: str | None
    report_to: str | Sequence[str] | None


@overload
def harden(
    *,
    model: FileName,
    goals: FileName,
    out: FileName,
    dry_run: Literal[False] = False,
    **options: Unpack[HardenOptions],
) -> RunResults: ...


@overload
def harden(
    *, model: FileName, goals: FileName, out: FileName, dry_run: Literal[True], **options: Unpack[HardenOptions]
) -> Plan: ...


def harden(
    *, model: FileName, goals: FileName, out: FileName, dry_run: bool = False, **options: Unpack[HardenOptions]
) -> RunResults | Plan:
    """Harden a model behind the gate. The keywords are the options of `turnahead harden`."""
    definition = define_hardening(str(model), Path(goals), Path(out), options)
    return run_or_plan(definition, dry_run)


def define_hardening(model: str, goals: Path, out: Path, options: HardenOptions) -> RunDefinition:
    reject_unknown_options(options, HardenOptions)
    purpose: dict[str, Any] = {"name": "harden", "audit": None}
    if services := options.get("report_to"):
        purpose["machine.report_to"] = [services] if isinstance(services, str) else services
    if safe_reply := (options.get("safe_reply") or "").strip():
        purpose |= {"pairs.safe_replies": True, "pairs.safe_reply": safe_reply}
    definition = define_own_model_run(model, goals, out, options, purpose, HARDENING)
    if definition.experiment.pairs.tokens != "final":
        raise BadInput('harden keeps pairs.tokens = "final": no judge reads the reasoning, so it must not be rewarded')
    return definition
