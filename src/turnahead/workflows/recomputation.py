"""Recompute a finished run from its journal and its adapters, in a scratch directory. No model is called."""

from dataclasses import replace
from pathlib import Path

from turnahead.checks.validity import require_provenance
from turnahead.pipeline.calling import CallingStage
from turnahead.pipeline.executor import run_stages
from turnahead.results.schema import Results, StoredVerdict
from turnahead.stages.pairs import BuildPairs
from turnahead.stages.preflight import Preflight
from turnahead.stages.report import WriteReport
from turnahead.store import records
from turnahead.store.units import Shard
from turnahead.system.log import suppress_progress
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import build_workflow

_INPUTS = ("run.json", "pins.json", "journal", "adapters", "train", "dose", "models", "usage")


def recompute_results(directory: Path, scratch: Path) -> Results:
    """Raise MissingCallError if the journal lacks a call, and StageFailed if no stored adapter fits the pairs."""
    for name in _INPUTS:
        if (directory / name).exists():
            (scratch / name).symlink_to(directory / name)
    run = RunDefinition.open(scratch)
    run = replace(run, context=replace(run.context, is_replay=True))
    workflow = build_workflow(run)
    # The preflight's key depends on the host's GPUs, and its record may hold the score of an audit's first answer.
    for path in (records.load_record(directory / "index.json") or {}).get("preflight", {}).values():
        records.save_record(
            workflow.get_stage(Preflight).get_record_path(run.context), records.load_record(directory / path)
        )
    with suppress_progress():
        for stage in workflow.stages:
            if stage.trains:
                stage.load(run.context)
            elif isinstance(stage, CallingStage | BuildPairs):
                run_stages([stage], run.context, Shard())
    report = workflow.get_stage(WriteReport)
    results = report.build_results(run.context)
    verdict = require_provenance(results, report.config.check(results))
    results.verdict = StoredVerdict(outcome=verdict.outcome, headline=verdict.headline)
    return results
