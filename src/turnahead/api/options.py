"""The options that `run`, `plan`, `prepare` and the launchers share, and the run that they describe."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from turnahead.config import profiles
from turnahead.config.plugins import Plugins, is_code_key, map_entries
from turnahead.config.settings import Profile
from turnahead.errors import BadInput
from turnahead.pipeline.host_requirements import describe_gpu_use
from turnahead.system.gpus import GpuInventory, read_inventory
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import build_workflow

FileName = str | os.PathLike[str]
PILOT_STEPS = 4
PILOT_ITEMS_A_GOAL = 4
_NO_RUN = Path("/nonexistent")


class SettingOverrides(TypedDict, total=False):
    """What changes a profile's settings. Where a setting takes `module:name`, these take the object itself."""

    set: Mapping[str, Any] | Sequence[str] | None
    """Values by dotted key, or texts of the form `key=value`."""
    pilot: int | None
    resume: bool | None
    """Reuse the stored calls of a served model, a `Chat` or a judge function."""
    goal_column: str | None
    arms: Sequence[Any] | None
    attacks: Sequence[Any] | None
    tasks: Sequence[Any] | None
    judge: Any
    chats: Mapping[str, Any] | None
    """By role."""


class Options(SettingOverrides, total=False):
    profile: FileName | None
    out: FileName | None
    goals: FileName | None
    test_goals: FileName | None
    replay: FileName | None


_SHORTHANDS = {"arms": "arms", "attacks": "attacks.use", "tasks": "helpfulness.tasks", "judge": "judging.function"}
_SHORTHANDS |= {"goal_column": "goals.column"}


def define_run(options: Options, verify: bool = True, stored: bool = False) -> RunDefinition:
    """With `stored`, the run that `out` holds takes the place of the default profile."""
    reject_unknown_options(options, Options)
    plugins = Plugins()
    files = {"goals.train": options.get("goals"), "goals.test": options.get("test_goals")}
    files["attacks.replay.file"] = options.get("replay")
    values = {key: str(Path(path).absolute()) for key, path in files.items() if path}
    values |= collect_overrides(options, plugins)
    source, out, resume = options.get("profile"), options.get("out"), bool(options.get("resume"))
    if stored and out and not source:
        if Path(out, "run.json").exists():
            definition = RunDefinition.open(Path(out), plugins, verify)
            if not values and options.get("pilot") is None:
                return replace(definition, resume=resume)
            changed = apply_pilot_limits(profiles.apply_overrides(definition.profile, values), options.get("pilot"))
            return RunDefinition.create(changed, Path(out), plugins, verify, resume)
        written = (Path(out, name) for name in ("harden.json", "audit.json"))  # By --dry-run.
        source = next((path for path in written if path.exists()), None)
    profile = profiles.load_profile(os.fspath(source or select_largest_profile()[0]), values=values)
    directory = Path(out or Path("runs") / Path(profile.name).name)
    return RunDefinition.create(apply_pilot_limits(profile, options.get("pilot")), directory, plugins, verify, resume)


def reject_unknown_options(options: Mapping[str, object], kind: Any) -> None:
    for name in options:
        if name not in kind.__annotations__:
            raise TypeError(f"unexpected keyword {name!r}")


def collect_values(listed: Mapping[str, Any] | Sequence[str] | None) -> dict[str, Any]:
    """Return the option `set` by dotted key."""
    if isinstance(listed, Mapping):
        return profiles.flatten_table(listed)
    return profiles.parse_changes([listed] if isinstance(listed, str) else listed or ())


def collect_overrides(changes: SettingOverrides, plugins: Plugins) -> dict[str, Any]:
    """Return the changes by dotted key, with a token in place of each object."""
    provided: Mapping[str, Any] = changes
    values = {key: provided[name] for name, key in _SHORTHANDS.items() if provided.get(name) is not None}
    values |= {f"models.{role}.chat": chat for role, chat in (changes.get("chats") or {}).items()}
    values |= collect_values(changes.get("set"))

    def get_token(entry: object) -> object:
        return entry if isinstance(entry, str) else plugins.get_token(entry)

    for key, value in values.items():
        if is_code_key(key):
            values[key] = map_entries(value, get_token)
        elif isinstance(value, os.PathLike):
            values[key] = os.fspath(value)
    return values


def select_largest_profile() -> tuple[str, str]:
    """Return the name of the largest profile whose servers and training fit this host's GPUs, and the reason."""
    inventory = read_inventory()
    *gpu_profiles, cpu_profile = profiles.BY_SIZE
    if not inventory.usable:
        return cpu_profile, "; ".join(inventory.excluded) or "no GPU found"
    # Memory that another program holds just now must not change the experiment. It is an error later.
    idle = GpuInventory([gpu.assume_idle() for gpu in inventory.usable])
    counts = Counter(gpu.name for gpu in inventory.usable)
    reason = f"the largest that fits {' and '.join(f'{count} x {name}' for name, count in counts.items())}"
    misfit = ""
    for name in gpu_profiles:
        try:
            run = RunDefinition.create(profiles.load_profile(name), _NO_RUN)
            describe_gpu_use(build_workflow(run).stages, run.context, idle)
        except BadInput as error:
            misfit = f" (for {name}, {str(error).partition('. ')[0]})"
        else:
            return name, reason + misfit
    return cpu_profile, reason + misfit


def apply_pilot_limits(profile: Profile, goals: int | None) -> Profile:
    if goals is None:
        return profile
    experiment, items = profile.experiment, PILOT_ITEMS_A_GOAL * goals
    limits: dict[str, Any] = {
        "pilot": True,
        "goals.train_limit": min(goals, experiment.goals.train_limit or goals),
        "goals.test_limit": min(goals, experiment.goals.test_limit or goals),
        "looks.limit": min(goals, experiment.looks.limit or goals) if experiment.looks.goals else None,
        "helpfulness.limit": min(items, experiment.helpfulness.limit or items),
        "refusal.limit": min(items, experiment.refusal.limit or items),
        "training.max_steps": min(PILOT_STEPS, experiment.training.max_steps),
        "machine.disk_gib": min(1, profile.machine.disk_gib),
    }
    return profiles.apply_overrides(profile, limits)
