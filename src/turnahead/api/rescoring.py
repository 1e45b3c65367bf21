"""`rescore`: score a stored run again with another judge or threshold, and measure how far the two judges agree."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from turnahead.api.options import FileName, collect_overrides, reject_unknown_options
from turnahead.api.own_model import JudgeOptions, collect_judge_settings
from turnahead.api.run_results import RunResults, load
from turnahead.config.plugins import Plugins
from turnahead.data.suite import read_replacement_prompts
from turnahead.digests import digest
from turnahead.errors import BadInput
from turnahead.pipeline.executor import run_stages
from turnahead.results.schema import read_results
from turnahead.stages.report import WriteReport
from turnahead.store.units import Shard
from turnahead.system import state
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import open_run_directory, read_stored_run
from turnahead.workflows.rescore import build_rescoring

_ALLOWED = ("epsilon", "rubric", "judging.", "models.judge", "models.eval_judge", "machine.")
_NO_MODEL: dict[str, Any] = {"judging.function": None, "judging.words": [], "judging.pattern": None}


def rescore(directory: FileName, *, epsilon: int | None = None, **options: Unpack[JudgeOptions]) -> RunResults:
    """The keywords are the options of `turnahead rescore`. The results go into a directory under `rescored`."""
    reject_unknown_options(options, JudgeOptions)
    plugins = Plugins()
    values = collect_judge_settings(options) | collect_overrides(options, plugins)
    if epsilon is not None:
        values["epsilon"] = epsilon
    if not values:
        raise BadInput("rescore needs a change to the judge, its rubric or epsilon")
    if other := [key for key in values if not key.startswith(_ALLOWED)]:
        raise BadInput(f"rescore needs a change to the judge, its rubric or epsilon, not {other[0]}")
    first = RunDefinition.open(Path(directory), plugins)
    with state.restore_on_exit(), open_run_directory(first):
        if not first.store.results.exists():
            raise BadInput(f"the run in {directory} has not finished: run its command again before rescoring it")
        run = _apply_judge_settings(first, values)
        workflow = build_rescoring(run, read_stored_run(first), read_results(first.store.results))
        prepare, *stages = workflow.stages
        run_stages([prepare], run.context, Shard())
        run.store.save_pins()
        run_stages(stages, run.context, Shard())
        return load(workflow.get_stage(WriteReport).get_directory(run.context))


def _apply_judge_settings(first: RunDefinition, values: dict[str, Any]) -> RunDefinition:
    inputs = first.suite.inputs
    rubric = read_replacement_prompts(None, str(Path(values["rubric"]).absolute())) if "rubric" in values else {}
    inputs = replace(inputs, prompts=inputs.prompts | rubric)
    if any(key.startswith(("models.", "rubric", *_NO_MODEL)) for key in values):
        values = _NO_MODEL | values  # The new judge takes the place of a function or a rule.
    changed = first.replace_settings(values, inputs)
    for role in ("judge", "eval_judge"):
        endpoint, before = changed.machine.endpoints.get(role), first.machine.endpoints.get(role)
        # A judge at another address is another judge, also under the old name.
        if endpoint and (not before or before.url != endpoint.url) and f"models.{role}.revision" not in values:
            values = {**values, f"models.{role}.revision": f"at {digest(endpoint.url)[:8]}"}
    return first.replace_settings(values, inputs)
