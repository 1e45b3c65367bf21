"""Make a run directory belong to a run: fetch its inputs, archive the verdict of a different run, and save run.json."""

from collections.abc import Sequence

from turnahead.digests import digest
from turnahead.models.catalog import get_first_value_pin
from turnahead.pipeline.host_requirements import list_roles
from turnahead.pipeline.workflow import Workflow
from turnahead.stages.preflight import Preflight, describe_servers
from turnahead.stages.prepare import Prepare
from turnahead.store import migrations, records
from turnahead.store.archive import archive_adapters, archive_reports
from turnahead.system.log import get_logger
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.generations import start_generation

logger = get_logger(__name__)

_OUTPUT_OPTIONS = ("vllm_options", "json_schemas")


def register_run(run: RunDefinition, workflow: Workflow, step_names: Sequence[str]) -> None:
    store, description = run.store, records.load_record(run.store.description)
    stored = RunDefinition.open(store.directory) if description else None
    stored_identity = _identify_run(stored) if stored else {}
    is_upgraded = bool(description) and migrations.is_from_earlier_release(description)
    if "prepare" in step_names or is_upgraded:
        for name in start_generation(run):
            logger.warning(f"{name} may have changed, so it is called afresh. To reuse its stored calls, give --resume")
    for note in run.suite.inputs.notes:
        logger.warning(note)
    for_training = not {"prepare", "preflight", "train"}.isdisjoint(step_names)
    workflow.get_stage(Prepare).run(run.context, for_training)
    first_machine = (stored or run).machine.model_dump(mode="json")
    for option in _OUTPUT_OPTIONS:
        store.pins.setdefault(get_first_value_pin(option), digest(first_machine[option]))
    # A part that is new, such as the pin of a model that is fetched only now, changes no result.
    if not stored_identity.items() <= _identify_run(run).items():
        archive_reports(store)  # Or they would stand for this run, should it stop.
        if not (run.experiment.pilot or workflow.name == "audit"):
            archive_adapters(store)
            if "prepare" in step_names:  # The stages link their own results again.
                store.remove_exports()
    if is_upgraded:
        _migrate_preflight_record(run, workflow)
    run.save()


def _identify_run(run: RunDefinition) -> dict[str, object]:
    """Return all that determines a run's results, part by part."""
    inputs, models = run.suite.inputs, run.context.models
    parts = {
        "settings": digest(run.experiment),
        "goals": digest(inputs.train, inputs.test, inputs.dialogues, inputs.further, inputs.validation),
        "replay": digest(inputs.replayed),
        "generations": digest(run.context.list_generations()),  # A generation has no pin until its first increment.
    }
    identified = (
        role
        for role in models.list_chat_roles()
        if not models.runs_locally(role) or models.get_pin(models.get_model(role))
    )
    return {**parts, **{role: models.get_identity(role) for role in identified}, **run.prompts.key, **run.store.pins}


def _migrate_preflight_record(run: RunDefinition, workflow: Workflow) -> None:
    preflight, models = workflow.get_stage(Preflight), run.context.models
    identities = [models.get_identity(role) for role in list_roles(workflow.stages)]
    weights, servers = models.identify_weights(models.get_model("defender")), describe_servers(run.context)
    has_passed = migrations.has_passed_preflight(run.store, run.experiment, weights, identities, servers)
    if has_passed and not preflight.config.answer_harm:
        records.save_record(preflight.get_record_path(run.context), True)
