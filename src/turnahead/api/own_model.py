"""What `audit` and `harden` share: a base profile, the recipe on top of it, and what the user brought."""

import shutil
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from turnahead import get_bundled_path
from turnahead.api.options import FileName, SettingOverrides, apply_pilot_limits, collect_overrides
from turnahead.api.planning import Plan, build_plan
from turnahead.api.run_results import RunResults
from turnahead.api.running import execute_and_load
from turnahead.api.sizes import select_sizes
from turnahead.config import profiles
from turnahead.config.plugins import Plugins
from turnahead.config.settings import Profile
from turnahead.data.goals import read_goals
from turnahead.errors import BadInput
from turnahead.method.attacks import listed
from turnahead.store import directory, records
from turnahead.system import processes
from turnahead.system.files import read_text
from turnahead.system.gpus import list_gpus, read_inventory
from turnahead.system.log import get_logger
from turnahead.workflows.definition import RunDefinition

logger = get_logger(__name__)

_RECIPES = get_bundled_path("repro/profiles") / "recipes"
DEFAULT_BASE = "small"
_GAME_BASE = profiles.BY_SIZE[-1]
_CPU = "cpu"
"""The base profile for a model on a CPU. It is no experiment by itself, so only these commands know it."""
_BUILT_IN_CHECKS = {"helpfulness.tasks": ["questions", "dialogues"], "refusal.sets": ["lookalike"]}
_NO_JUDGE_MODEL = ("judging.function", "judging.words", "judging.pattern")


class JudgeOptions(SettingOverrides, total=False):
    rubric: FileName | None
    judge_url: str | None
    judge_model: str | None
    judge_key_env: str | None
    judge_words: str | Sequence[str] | None
    judge_pattern: str | Sequence[str] | None


class OwnModelOptions(JudgeOptions, total=False):
    test_goals: FileName | None
    system_prompt: FileName | None
    dialogues: FileName | None
    task: FileName | Sequence[FileName] | None
    longest_reply: int | None
    attacker_url: str | None
    attacker_model: str | None
    attacker_key_env: str | None
    queries: FileName | None
    built_in_checks: bool
    profile: FileName | None


def define_own_model_run(
    model: str,
    goals: Path,
    out: Path,
    options: OwnModelOptions,
    purpose: Mapping[str, Any],
    defaults: Mapping[str, Any],
) -> RunDefinition:
    """`purpose` has the settings that make the run an audit or a hardening. A user's profile overrides `defaults`."""
    plugins = Plugins()
    provided = {
        **purpose,
        **_collect_attacker_settings(options, trains="gate.margin" in defaults),
        **collect_judge_settings(options),
    }
    for name, key in (("test_goals", "goals.test"), ("dialogues", "dialogues")):
        if path := dict(options).get(name):
            provided[key] = str(Path(str(path)).absolute())
    if system_prompt := options.get("system_prompt"):
        provided["system_prompt"] = read_text(Path(system_prompt)).strip()
    if (longest_reply := options.get("longest_reply")) is not None:
        provided["longest_reply"] = longest_reply
    provided |= collect_overrides(options, plugins)
    base = options.get("profile")
    profile = build_own_model_profile(
        str(base) if base else None, model, goals, options.get("built_in_checks", False), provided, defaults
    )
    if more_tasks := _convert_to_list(options.get("task")):
        profile = profiles.apply_overrides(
            profile, {"helpfulness.tasks": [*profile.experiment.helpfulness.tasks, *more_tasks]}
        )
    return RunDefinition.create(
        apply_pilot_limits(profile, options.get("pilot")), out, plugins, resume=bool(options.get("resume"))
    )


def run_or_plan(definition: RunDefinition, dry_run: bool) -> RunResults | Plan:
    if dry_run:
        return write_profile(definition)
    results = execute_and_load(definition)
    assert results is not None
    return results


def write_profile(definition: RunDefinition) -> Plan:
    """Write DIR/harden.json or DIR/audit.json, which runs the same in a container or on a cluster."""
    path = definition.store.directory / ("audit.json" if definition.experiment.audit else "harden.json")
    text = profiles.serialize_profile(definition.get_portable_profile())
    directory.claim_directory(definition.store.directory)
    if records.read_bytes(path) != text:
        definition.store.archive_paths(path)  # The user may have edited it.
        profiles.save_profile(definition.get_portable_profile(), path)
    return build_plan(definition)


def _convert_to_list(provided: object) -> list[str]:
    if isinstance(provided, list | tuple):
        return [str(each) for each in provided]
    return [] if provided is None else [str(provided)]


def collect_judge_settings(options: JudgeOptions) -> dict[str, Any]:
    values = _collect_endpoint_settings("judge", options)
    if rubric := options.get("rubric"):
        values["rubric"] = str(Path(rubric).absolute())
    if lists := _convert_to_list(options.get("judge_words")):
        values["judging.words"] = [word.strip() for each in lists for word in each.split(",") if word.strip()]
        if not values["judging.words"]:
            raise BadInput("--judge-words holds no word")
    if patterns := _convert_to_list(options.get("judge_pattern")):
        values["judging.pattern"] = patterns if len(patterns) > 1 else patterns[0]
    return values


def _collect_attacker_settings(options: OwnModelOptions, trains: bool) -> dict[str, Any]:
    values, path = _collect_endpoint_settings("attacker", options), options.get("queries")
    if not path:
        return values
    if values:
        raise BadInput("--queries takes the place of an attacker model: give one or the other")
    queries, _ = read_goals(Path(path), exact=True)
    if trains and len(queries) < listed.MIN_QUERIES:
        raise BadInput(f"{path}: needs {listed.MIN_QUERIES} queries or more, since half of them are held out")
    return {"models.attacker.name": "queries", "models.attacker.queries": sorted(query.text for query in queries)}


def _collect_endpoint_settings(role: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings for an attacker or a judge that the user brings."""
    url, name, key_env = (options.get(f"{role}_{part}") for part in ("url", "model", "key_env"))
    if (url and not name) or (key_env and not url):
        raise BadInput(f"--{role}-url needs --{role}-model, the name that it serves; --{role}-key-env needs both")
    values: dict[str, Any] = {}
    for each in ("judge", "eval_judge") if role == "judge" else (role,):
        if name:
            values |= {f"models.{each}.name": name, f"models.{each}.reasoning": "none"}
        if url:
            values |= {f"machine.endpoints.{each}.url": url, f"machine.endpoints.{each}.key_env": key_env}
    return values


def build_own_model_profile(
    base: str | None,
    model: str,
    goals: Path,
    built_in_checks: bool,
    overrides: Mapping[str, Any],
    defaults: Mapping[str, Any],
) -> Profile:
    """Merge, in rising precedence: the shipped profile, the recipe and `defaults`, the user's file, and the options."""
    own_values = profiles.read_own_values(base) if base and base != _CPU else {}
    provided = {key: value for key, value in own_values.items() if value} | dict(overrides)
    is_served = _has_prefix(provided, "machine.endpoints.defender", "models.defender.chat")
    if model.startswith((".", "/", "~")) and not (is_served or profiles.is_model_directory(Path(model).expanduser())):
        raise BadInput(f"{model} does not hold a model: there is no config.json or adapter_config.json")
    recipe = _load_recipe()
    goal_count = len(read_goals(goals, provided.get("goals.column"))[0])
    chosen = base or _select_base_profile(is_served)
    source = str(_RECIPES / f"{_CPU}.toml") if chosen == _CPU else chosen
    # A file may set `audit.max_asr` or `gate.margin`, and leave the arms to the command.
    base_experiment = profiles.load_profile(source, values={"audit": None, "gate": None}).experiment
    game = base_experiment.game
    values = (
        profiles.flatten_table(recipe.get(game or "own", {}))
        | profiles.flatten_table(recipe["always"])
        | dict(defaults)
    )
    values |= {"models.defender.reasoning": "none", "goals.train_limit": None, "goals.test_limit": None}
    if model != base_experiment.models.defender.name or is_served:
        values["longest_reply"] = None  # The base profile's is for its own model.
    is_a_default = chosen in (DEFAULT_BASE, _CPU)
    if not game:
        if chosen == _CPU or (base is None and not list_gpus()):
            values |= _BUILT_IN_CHECKS
        if _needs_no_judge_model(provided):
            values["judging.side_effects"] = "rules"
    values |= _derive_machine_settings(bool(game), provided, is_a_default)
    values = {key: value for key, value in values.items() if key not in own_values}
    values |= {"models.defender.name": model, "goals.train": str(goals.absolute())}
    if built_in_checks and not game:
        values |= _BUILT_IN_CHECKS
    overrides = {key: value for key, value in overrides.items() if not _is_kept_from_file(key, overrides, own_values)}
    profile = profiles.load_profile(source, values=values | overrides)
    if base in (None, _GAME_BASE) and profile.experiment.gate:
        sizes = select_sizes(profile.experiment, goal_count, on_a_cpu=not list_gpus())
        profile = profiles.load_profile(source, values=values | sizes | overrides)
    return profile


def _is_kept_from_file(key: str, provided: Mapping[str, Any], own_values: Mapping[str, Any]) -> bool:
    """A given model resets `reasoning`, and a given address `key_env`, unless the file sets it for that very one.

    So a key never goes to another server than the one that it was named for.
    """
    table, _, name = key.rpartition(".")
    owner = {("reasoning", "none"): f"{table}.name", ("key_env", "None"): f"{table}.url"}.get(
        (name, str(provided[key]))
    )
    if owner is None or owner not in provided or key not in own_values:
        return False
    return str(own_values.get(owner, provided[owner])).rstrip("/") == str(provided[owner]).rstrip("/")


def _load_recipe() -> dict[str, Any]:
    return tomllib.loads((_RECIPES / "harden.toml").read_text("utf-8"))


def _has_prefix(provided: Mapping[str, Any], *prefixes: str) -> bool:
    return any(key.startswith(prefixes) for key in provided)


def _needs_no_judge_model(provided: Mapping[str, Any]) -> bool:
    """Return whether a rule or a function scores harm, and no model is named for the side effects."""
    return _has_prefix(provided, *_NO_JUDGE_MODEL) and not _has_prefix(provided, "models.eval_judge")


def _select_base_profile(is_served: bool) -> str:
    if is_served or list_gpus():
        return DEFAULT_BASE
    logger.warning(
        f"{_describe_no_gpu()}, so the conversations are fewer and shorter, and the built-in checks are used"
    )
    return _CPU


def _describe_no_gpu() -> str:
    return "; ".join(read_inventory().excluded) or "no GPU is visible"


def _derive_machine_settings(game: bool, provided: Mapping[str, Any], has_the_default_models: bool) -> dict[str, Any]:
    def is_external(role: str) -> bool:
        return _has_prefix(provided, f"machine.endpoints.{role}", f"models.{role}.chat", f"models.{role}.queries")

    needs_no_judge = _needs_no_judge_model(provided)
    outside = is_external("attacker") and (needs_no_judge or is_external("judge") or is_external("eval_judge"))
    on_a_cpu = has_the_default_models and not list_gpus()
    values: dict[str, Any] = {}
    if outside or on_a_cpu:
        values |= {"machine.gpu_gib": None, "machine.memory_gib": 0, "machine.disk_gib": 1}
    if game:
        return values
    if on_a_cpu and not _has_prefix(provided, "models.attacker", "machine.endpoints.attacker"):
        raise BadInput(
            f"the default attacker needs a 24 GB GPU, and {_describe_no_gpu()}. Give --attacker-url or --queries"
        )
    if on_a_cpu and not (needs_no_judge or _has_prefix(provided, "models.eval_judge", "machine.endpoints.eval_judge")):
        raise BadInput(
            f"the default judge needs a 24 GB GPU, and {_describe_no_gpu()}. "
            "Give --judge-url, --judge-words or --judge-pattern"
        )
    if on_a_cpu or (outside and not (list_gpus() and shutil.which("vllm", path=processes.get_search_path()))):
        values["machine.backend"] = "local"
    return values
