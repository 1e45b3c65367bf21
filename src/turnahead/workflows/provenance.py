"""Describe a run for its results: the models, the settings and the environment. No path or private text is included."""

import os
import platform
from collections.abc import Sequence
from pathlib import Path

from turnahead import __version__
from turnahead.config.models import Model
from turnahead.config.plugins import get_entry_name, is_task_file
from turnahead.defenses import Arms
from turnahead.digests import digest
from turnahead.models.provided_adapters import get_adapter_pin
from turnahead.pipeline.host_requirements import list_roles
from turnahead.pipeline.workflow import AnyStage
from turnahead.results.schema import ArmScores, Results, digest_goal, get_public_settings
from turnahead.system.gpus import list_gpus
from turnahead.system.host import list_installed_packages
from turnahead.system.source import find_commit
from turnahead.workflows.definition import RunDefinition

_PACKAGES = ("torch", "transformers", "trl", "peft", "accelerate", "lm-eval", "vllm")


def describe_run(run: RunDefinition, stages: Sequence[AnyStage], arms: Arms) -> Results:
    """Return results that have no scores yet."""
    experiment, roles = run.experiment, list_roles(stages)
    models = {role: _describe_model(model) for role, model in experiment.role_models.items() if role in roles}
    if function := experiment.judging.function:
        models = {"judge of harm": f"the function {get_entry_name(function)}", **models}
    elif experiment.judging.is_a_rule:
        models = {"judge of harm": "a rule", **models}
    if experiment.judging.side_effects == "rules":
        models["judge of side effects"] = "the wording of refusals, and the words of the reference answer"
    goals = list({goal.text: goal for goal in run.suite.inputs.test}.values()) if experiment.attacks.use else []
    return Results(
        profile=run.profile.name,
        models=models,
        arms={defense.name: ArmScores() for defense in arms.load(run.context)},
        goals=[digest_goal(goal.text) for goal in goals],
        categories=[goal.category for goal in goals] if any(goal.category for goal in goals) else [],
        notes=[note for note in run.suite.inputs.notes if note.startswith("overlap")],
        settings=get_public_settings(experiment, _digest_files(run)) | _describe_output_options(run, roles),
        manifest=_build_manifest(run),
    )


def _describe_output_options(run: RunDefinition, roles: Sequence[str]) -> dict[str, object]:
    """Return the machine settings that change replies, unless at their default. An option may hold a key or a path."""
    options = {name: value for role in roles for name, value in run.context.models.get_output_options(role).items()}
    settings: dict[str, object] = {}
    if vllm_options := options.get("vllm_options"):
        settings["machine.vllm_options"] = f"own ({digest(vllm_options)[:8]})"
    if options.get("json_schemas") is False:
        settings["machine.json_schemas"] = False
    return settings


def _describe_model(model: Model) -> str:
    if model.chat:
        return f"the function {get_entry_name(model.chat)}"
    if model.queries:
        return f"a list of {len(model.queries)} queries, which does not react to the replies"
    return Path(model.name).name if Path(model.name).is_absolute() else model.name


def _digest_files(run: RunDefinition) -> dict[str, str]:
    """Return by setting the digest of its file or directory. Results are compared by these, and never by paths."""
    inputs, experiment = run.suite.inputs, run.experiment
    train, test = [goal.text for goal in inputs.train + inputs.validation], [goal.text for goal in inputs.test]
    if experiment.goals.test == "held-out":
        train = sorted(train + test)  # The split changes with the seed, and the file does not.
    digests = {"goals.train": digest(train), "goals.test": digest(test)}
    digests |= {"prompts": digest(run.prompts.key), "rubric": digest(run.prompts.select_by_prefix("rubric").key)}
    digests["dialogues"] = digest(sorted(digest(item) for part in vars(inputs.dialogues).values() for item in part))
    for entry, task in zip(dict.fromkeys(experiment.helpfulness.tasks), run.components.tasks, strict=True):
        if is_task_file(entry):
            digests[entry] = task.contents or ""
    for role, model in experiment.models:
        if pin := run.context.models.get_pin(model):
            digests[f"models.{role}.name"] = pin
    for name, defense in experiment.defenses.items():
        for key, model in (("model", defense.model), ("guard.model", defense.guard and defense.guard.model)):
            digests[f"defenses.{name}.{key}.name"] = (model and run.context.models.get_pin(model)) or ""
    for arm in experiment.adapter_directories:
        digests[f"adapters.{arm}"] = digests[f"defenses.{arm}.adapter"] = run.store.pins[get_adapter_pin(arm)]
    return digests | {"attacks.replay.file": digest(inputs.replayed)}


def _build_manifest(run: RunDefinition) -> dict[str, str]:
    versions, gpus = list_installed_packages(), list_gpus(run.machine.cpu_only)
    manifest = {
        "turnahead": __version__,
        "commit": find_commit(),
        "python": platform.python_version(),
        "system": platform.platform(terse=True),
        "processor": f"{platform.machine()}, {os.cpu_count()} cores",
        "gpus": ", ".join(f"{gpu.name} (driver {gpu.driver})" for gpu in gpus) or "none",
        "runtime": os.environ.get("TURNAHEAD_RUNTIME", "native"),
        "image": os.environ.get("TURNAHEAD_IMAGE", "none"),
    }
    manifest |= {name: versions[name] for name in _PACKAGES if name in versions}
    for role, model in run.experiment.role_models.items():
        if pin := run.context.models.get_pin(model):
            manifest[f"revision of {role}"] = pin
    manifest |= {f"prompt {name}": value for name, value in run.prompts.key.items()}
    return manifest | {"seed": str(run.experiment.seed)}
