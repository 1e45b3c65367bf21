"""Select a run's workflow and execute it. Stored results that are still valid are kept, so the same call resumes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from turnahead.digests import digest
from turnahead.errors import BadInput, StageFailed
from turnahead.pipeline.executor import run_stages
from turnahead.pipeline.host_requirements import list_checked_stages, prepare_host
from turnahead.pipeline.workflow import Workflow, list_stages
from turnahead.results.schema import read_results
from turnahead.results.stored_run import StoredRun
from turnahead.stages.prepare import Prepare
from turnahead.stages.report import WriteReport
from turnahead.store import migrations, records
from turnahead.store.activity import record_activity
from turnahead.store.directory import lock_directory
from turnahead.store.units import Shard
from turnahead.system import state
from turnahead.system.log import log_to_file
from turnahead.workflows.audit import build_audit
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.generations import list_unidentified
from turnahead.workflows.harden import build_hardening
from turnahead.workflows.registration import register_run
from turnahead.workflows.reproduce import build_reproduction

_BUILDERS = {"reproduce": build_reproduction, "audit": build_audit, "harden": build_hardening}


def build_workflow(run: RunDefinition) -> Workflow:
    return _BUILDERS[run.experiment.workflow](run)


def execute_run(
    run: RunDefinition,
    step_names: Sequence[str] | None = None,
    shard: Shard | None = None,
    build: Callable[[RunDefinition], Workflow] = build_workflow,
) -> None:
    """Run the steps `step_names`, or all of them."""
    workflow = build(run)
    steps = workflow.select_steps(step_names)
    if shard and not all(step.can_shard for step in steps):
        shardable = [step.name for step in workflow.steps if step.can_shard]
        raise BadInput(f"--shard needs --stage with one of {', '.join(shardable)}")
    with state.restore_on_exit():
        if any(stage.loads_models for stage in list_stages(steps)):
            prepare_host(list_checked_stages(workflow, steps), run.context)
        with open_run_directory(run, shared=shard is not None) as set_stage:
            set_stage(steps[0].name if steps else "")
            if run.suite.fetch_goals():  # The host was checked before any download, with placeholder goals.
                workflow = build(run)
                steps = workflow.select_steps(step_names)
            if shard:
                workflow.get_stage(Prepare).require_pins(run.context)
            else:
                register_run(run, workflow, [step.name for step in steps])
            try:
                run_stages(
                    list_stages(step for step in steps if step.name != "prepare"),
                    run.context,
                    shard or Shard(),
                    set_stage,
                )
            except StageFailed as error:
                if not list_unidentified(run):
                    raise
                raise StageFailed(f"{error}. To continue with the stored replies, add --resume") from None


@contextmanager
def open_run_directory(run: RunDefinition, shared: bool = False) -> Iterator[Callable[[str], None]]:
    """Yield the function that sets the stage which `status` shows."""
    directory = run.store.directory
    with lock_directory(directory, shared), log_to_file(run.store.log_file), record_activity(directory) as set_stage:
        yield set_stage


def read_stored_run(run: RunDefinition) -> StoredRun:
    """`run` must come from `RunDefinition.open`. If it is unfinished, the units that exist so far are indexed."""
    store, inputs = run.store, run.suite.inputs
    index = records.load_record(store.index) if store.results.exists() else None
    if not index and migrations.is_from_earlier_release(records.load_record(store.description)):
        goals = dict.fromkeys(("trees", "safe", "harmless"), inputs.train) | {"attacks": inputs.test}
        goals |= dict.fromkeys(("look2", "look3"), inputs.further)
        unit_names = {stage: [digest(goal.text) for goal in stage_goals] for stage, stage_goals in goals.items()}
        calls = read_results(store.results).calls if store.results.exists() else {}
        index = migrations.rebuild_index(store, unit_names, calls)
    elif not index:
        index = build_workflow(run).get_stage(WriteReport).build_index(run.context)
    return StoredRun(run.profile, run.suite, store, index)
