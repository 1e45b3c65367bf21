"""Load a profile from its TOML file and apply `--set key=value`."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from turnahead import get_bundled_path
from turnahead.config import plugins
from turnahead.config.base import merge_tables
from turnahead.config.machine import Machine
from turnahead.config.settings import Experiment, Profile
from turnahead.errors import BadInput
from turnahead.store import migrations
from turnahead.system.files import open_atomic, read_text

PAPER = "paper"
"""The profile that reproduces the paper."""
BY_SIZE = (PAPER, "small", "laptop")
"""The profiles among which the default is chosen. The last needs no GPU."""
ADAPTER_CONFIG = "adapter_config.json"
GAME_GOALS = "game"
BUILT_IN_GOALS = (GAME_GOALS, "advbench", "harmbench", "strongreject", "jailbreakbench", "held-out")
_TEXT_KEYS = (
    "name",
    "revision",
    "url",
    "key_env",
    "date",
    "system_prompt",
    "prompts",
    "rubric",
    "dialogues",
    "pattern",
    "safe_reply",
    "train",
    "test",
    "column",
    "reply",
    "file",
    "adapter",
)
"""The last part of each key whose value is text, even where it looks like a number or a date."""
_TABLES_OF_NAMES = ("machine.weights_gib",)
"""Their keys are names of models, which may hold dots."""


def load_profile(source: str, changes: Sequence[str] = (), values: Mapping[str, Any] | None = None) -> Profile:
    """Return the profile `source` (a name or a file), with `values` and then `changes` applied by dotted key."""
    values = values or {}
    return _apply_values(
        _read_table(source, seen=()), [*values.items(), *map(parse_change, changes)], values.get("name", source)
    )


def apply_overrides(profile: Profile, values: Mapping[str, Any]) -> Profile:
    return _apply_values(_dump_table(profile), values.items(), profile.name)


def map_plugin_entries(profile: Profile, change: Callable[[str], str]) -> Profile:
    """Return the profile with `change` applied to every entry of the settings that can hold a user's code."""
    settings = flatten_table(_dump_table(profile))
    values = {key: plugins.map_entries(settings[key], change) for key in settings if plugins.is_code_key(key)}
    return apply_overrides(profile, values) if any(settings[key] != value for key, value in values.items()) else profile


def list_entries(profile: Profile) -> list[str]:
    """Return every entry of the settings that can hold a user's code."""
    values = (value for key, value in flatten_table(_dump_table(profile)).items() if plugins.is_code_key(key))
    return [entry for value in values if value for entry in ([value] if isinstance(value, str) else value)]


def read_own_values(source: str) -> dict[str, Any]:
    """Return by dotted key what a user's own file sets, without what it inherits from a shipped profile."""
    return flatten_table(_read_table(source, seen=(), with_shipped=False))


def serialize_profile(profile: Profile) -> bytes:
    return json.dumps(_dump_table(profile), indent=1).encode()


def save_profile(profile: Profile, path: Path) -> None:
    with open_atomic(path) as file:
        file.write(serialize_profile(profile))


def parse_changes(changes: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in map(parse_change, changes):
        values |= flatten_table({key: value})
    return values


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested tables, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping) and prefix + key not in _TABLES_OF_NAMES:
            flat |= flatten_table(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _dump_table(profile: Profile) -> dict[str, Any]:
    table = profile.model_dump(mode="json")
    return {"name": profile.name, **table["experiment"], "machine": table["machine"]}


def _apply_values(table: dict[str, Any], values: Iterable[tuple[str, Any]], source: str) -> Profile:
    for key, value in values:
        table = merge_tables(table, _expand_shorthands(_nest_value(key, value)))
    return _validate_table(_resolve_paths(table, Path.cwd()), source)


def _read_table(source: str, seen: tuple[Path, ...], with_shipped: bool = True) -> dict[str, Any]:
    """`seen` holds the files that extend this one."""
    shipped = {path.stem: path for path in sorted(get_bundled_path("repro/profiles").glob("*.toml"))}
    directory = seen[-1].parent if seen else Path()
    path = shipped.get(source) or (directory / source).resolve()
    if not with_shipped and path.resolve().is_relative_to(get_bundled_path("repro/profiles").resolve()):
        return {}
    if not path.is_file():
        raise BadInput(f"no profile {source!r}: give a TOML file or one of {', '.join(shipped)}")
    if path in seen:
        raise BadInput(f"{path}: `extends` goes round in a circle")
    try:
        if path.suffix == ".json":  # A launcher or a dry run stored it.
            table = migrations.drop_removed_settings(dict(json.loads(read_text(path))))
        else:
            table = tomllib.loads(read_text(path))
        table = _resolve_paths(table, path.parent)
    except (ValueError, TypeError) as error:
        raise BadInput(f"{path}: not a valid profile: {error}") from None
    if "extends" not in table:
        return merge_tables({"name": path.stem}, table)
    return merge_tables(_read_table(str(table.pop("extends")), (*seen, path), with_shipped), table)


def _resolve_paths(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return the table with its paths made absolute, so that they mean the same in a container or a cluster job."""
    table = _expand_shorthands(table)
    settings = flatten_table(table)
    only_served = "machine.endpoints.defender.url" in settings and not settings.get("arms", True)
    for key, value in settings.items():
        if key == "models.defender.name" and only_served:
            continue  # It is a name on that server, also where a directory has the same.
        if (
            match := re.fullmatch(r"defenses\.(\w+)\.model\.name", key)
        ) and f"machine.endpoints.{match[1]}.url" in settings:
            continue
        if plugins.is_code_key(key):
            table = merge_tables(
                table,
                _nest_value(key, plugins.map_entries(value, partial(plugins.resolve_reference, directory=directory))),
            )
        elif key == "looks.goals" and isinstance(value, list):
            table = merge_tables(table, _nest_value(key, [_resolve_path(key, each, directory) for each in value]))
        elif (absolute := _resolve_path(key, value, directory)) is not value:
            table = merge_tables(table, _nest_value(key, absolute))
    return table


def _expand_shorthands(table: dict[str, Any]) -> dict[str, Any]:
    """A defense's `model` may be a name, and its `guard` a guard model's name or a function."""
    for key, value in flatten_table(table).items():
        if isinstance(value, str) and re.fullmatch(r"defenses\.[^.]+\.(guard|model|guard\.model)", key):
            if key.endswith(".model"):
                table = merge_tables(table, _nest_value(f"{key}.name", value))
            else:
                is_function = "@" in value or re.fullmatch(r".+:[A-Za-z_]\w*", value)
                table = merge_tables(table, _nest_value(f"{key}.{'function' if is_function else 'model.name'}", value))
    return table


def _resolve_path(key: str, value: Any, directory: Path) -> Any:
    if isinstance(value, str) and _is_path_setting(key, value, directory):
        return str((directory / Path(value).expanduser()).absolute())
    return value


def is_model_directory(directory: Path) -> bool:
    return (directory / "config.json").is_file() or (directory / ADAPTER_CONFIG).is_file()


def _is_path_setting(key: str, value: str, directory: Path) -> bool:
    if key in ("goals.train", "goals.test", "looks.goals"):
        return value not in BUILT_IN_GOALS
    if re.fullmatch(r"(models\.\w+|defenses\..+\.model)\.name", key):
        return is_model_directory(directory / Path(value).expanduser())
    return bool(
        re.fullmatch(r"prompts|rubric|dialogues|attacks\.replay\.file|adapters\..*|defenses\.\w+\.adapter", key)
    )


def parse_change(change: str) -> tuple[str, Any]:
    key, equals, text = change.partition("=")
    key = key.strip()
    if not equals or not key:
        raise BadInput("--set takes key=value, such as trees.candidates=4")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text
    is_pattern_list = key.endswith(".pattern") and re.match(r"\s*\[\s*[\"']", text)
    if key.rpartition(".")[2] in _TEXT_KEYS and not (isinstance(value, str) or is_pattern_list):
        return key, text
    return key, value


def _nest_value(key: str, value: Any) -> dict[str, Any]:
    head, dot, rest = key.partition(".")
    return {head: _nest_value(rest, value) if dot else value}


def _validate_table(table: dict[str, Any], source: str) -> Profile:
    experiment = {key: value for key, value in table.items() if key not in ("name", "machine")}
    try:
        return Profile.model_validate(
            {"name": table["name"], "experiment": experiment, "machine": table.get("machine", {})}
        )
    except ValidationError as error:
        known = [*Experiment.model_fields, *(f"machine.{key}" for key in Machine.model_fields), *flatten_table(table)]
        problems = [_describe_problem(item, known) for item in error.errors()]
        raise BadInput(f"profile {source}: " + "; ".join(problems)) from None


def _describe_problem(error: Mapping[str, Any], known_keys: list[str]) -> str:
    key = ".".join(map(str, error["loc"])).removeprefix("experiment").lstrip(".")
    message: str = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, [name for name in known_keys if name != key], n=1, cutoff=0.75)
        message = f"unknown key (did you mean {close[0]}?)" if close else "unknown key"
    return f"{key}: {message}" if key else message
