"""A user's own objects in the settings: pair rules, attacks, judges, `Chat`s and item sets.

A profile refers to one as `module:name`. Before a run, each reference is replaced by a token, `name@digest`, whose
digest is that of the code. So the code enters every key that its setting enters, and no path does.
"""

import importlib
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from turnahead.config.base import ROLES
from turnahead.config.fingerprints import compute_fingerprint
from turnahead.digests import digest
from turnahead.errors import BadInput

CODE_KEYS = (
    "arms",
    "attacks.use",
    "helpfulness.tasks",
    "refusal.sets",
    "judging.function",
    *(f"models.{role}.chat" for role in ROLES),
)
"""The settings that can hold a user's object, or a list with some."""
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,39}")
"""Of an arm, an attack or an item set. It goes into the names of files and metrics."""


def is_code_key(key: str) -> bool:
    return key in CODE_KEYS or bool(re.fullmatch(r"defenses\.\w+\.(guard(\.function)?|(guard\.)?model\.chat)", key))


def get_entry_name(entry: str) -> str:
    """Return the name in a token; a built-in name is its own."""
    return entry.partition("@")[0]


def is_reference(entry: object) -> bool:
    return isinstance(entry, str) and ":" in entry and not is_task_file(entry)


def is_task_file(entry: object) -> bool:
    return isinstance(entry, str) and entry.lower().endswith((".yaml", ".yml"))


def get_task_name(entry: str) -> str:
    """Return the name in the results of a task, which may be given by its file or by a name of lm-eval's."""
    name = Path(entry).stem if is_task_file(entry) else get_entry_name(entry)
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    if not plain[:1].isalpha():
        plain = f"task_{plain}"
    return plain if len(plain) <= 40 else f"{plain[:33]}_{digest(plain)[:6]}"


def map_entries(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a setting's single entry, or to each entry of its list."""
    if isinstance(value, list | tuple):
        return [change(entry) for entry in value]
    return None if value is None else change(value)


def resolve_reference(entry: Any, directory: Path) -> Any:
    """Return a reference to a module in `directory` as one to its file, which is also valid in a container or a job."""
    if is_task_file(entry):
        return str((directory / Path(entry).expanduser()).absolute())
    if not is_reference(entry):
        return entry
    module, _, name = entry.rpartition(":")
    file = directory / (module if module.endswith(".py") else module.replace(".", "/") + ".py")
    return f"{file.absolute()}:{name}" if file.is_file() else entry


class Plugins:
    """The user's objects of one run, by token."""

    def __init__(self, references: Mapping[str, str] | None = None) -> None:
        self.references = dict(references or {})
        """Where each token's object came from. One that was passed from Python has no entry."""
        self._objects: dict[str, Any] = {}
        self._files: dict[str, dict[str, Any]] = {}

    def get_token(self, entry: object) -> str:
        """Return the token of an object or of a reference. Any other text is returned as it is."""
        if isinstance(entry, str) and not is_reference(entry):
            return entry
        value = self._load_reference(entry) if isinstance(entry, str) else entry
        if isinstance(value, type):
            value = _create_instance(value)
        name = getattr(value, "name", None) or _get_function_name(value)
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            raise BadInput(f"{name!r} cannot be a name: use up to 40 letters, digits and _, starting with a letter")
        token = f"{name}@{compute_fingerprint(value)}"
        self._objects[token] = value
        if isinstance(entry, str):
            self.references[token] = entry
        return token

    def list_objects(self) -> dict[str, Any]:
        """Return the objects that are loaded, by token."""
        return dict(self._objects)

    def get_object(self, token: str) -> Any:
        if token in self._objects:
            return self._objects[token]
        if token not in self.references:
            raise BadInput(
                f"{get_entry_name(token)} is not built in. Give your own as module:name, or pass it from Python"
            )
        if self.get_token(self.references[token]) != token:
            raise BadInput(f"{self.references[token]} has changed since this run. Run its command again first")
        return self._objects[token]

    def _load_reference(self, reference: str) -> Any:
        module, _, name = reference.rpartition(":")
        try:
            members = self._import_members(module)
        except Exception as error:
            raise BadInput(f"{reference}: cannot import it: {type(error).__name__}: {error}") from None
        if name not in members:
            raise BadInput(f"{reference}: {module} has no {name}")
        return members[name]

    def _import_members(self, module: str) -> dict[str, Any]:
        if not module.endswith(".py"):
            return vars(importlib.import_module(module))
        if module not in self._files:
            # Read afresh for each run, and with its directory on the path, as a script would be.
            script = ModuleType(f"turnahead_plugin_{digest(module)}")
            script.__file__, sys.modules[script.__name__] = module, script
            sys.path.insert(0, str(Path(module).parent))
            try:
                exec(compile(Path(module).read_bytes(), module, "exec"), vars(script))
            finally:
                sys.path.remove(str(Path(module).parent))
            self._files[module] = vars(script)
        return self._files[module]


def _get_function_name(value: object) -> str:
    name = str(getattr(value, "__name__", ""))
    return name if NAME.fullmatch(name) else "function"


def _create_instance(kind: type) -> Any:
    try:
        return kind()
    except TypeError as error:
        raise BadInput(f"{kind.__name__} cannot be created without arguments: {error}") from None
