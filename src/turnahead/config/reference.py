"""The reference of all settings, from their descriptions: `python -m turnahead.config.reference docs/settings.md`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from turnahead.config.base import Settings
from turnahead.config.machine import Endpoint, Machine
from turnahead.config.models import Model
from turnahead.config.settings import Experiment, SamplingSettings

_OPENING = """# Settings

This page is written by `nox -s docs` from the descriptions in
[`config`](../src/turnahead/config). A setting is given in a profile or with `--set KEY=VALUE`, as
[Running](running.md#profiles) shows. Where no default is listed, the profile gives the value.
"""
_SHARED: dict[type[Settings], str] = {Model: "A model", SamplingSettings: "Sampling", Endpoint: "An endpoint"}
"""Tables that stand under several keys, and are listed once."""


def format_reference() -> str:
    sections = [_format_table("The experiment", Experiment, ""), _format_table("The machine", Machine, "machine.")]
    sections += [_format_table(title, kind, "") for kind, title in _SHARED.items()]
    return "\n".join([_OPENING, *sections])


def _format_table(title: str, kind: type[Settings], prefix: str) -> str:
    return "\n".join(
        [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *_format_rows(kind, prefix), ""]
    )


def _format_rows(kind: type[Settings], prefix: str) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        table = next((each for each in kinds if isinstance(each, type) and issubclass(each, Settings)), None)
        meaning = " ".join(f"{field.description}{_format_choices(field)}".split())
        if table in _SHARED:
            title = _SHARED[table]
            meaning += f" See [{title}](#{title.lower().replace(' ', '-')})."
        if table and table not in _SHARED and get_origin(field.annotation) is dict:
            name += ".NAME"
        yield f"| `{prefix}{name}` | {'' if table else _format_default(field)} | {meaning} |"
        if table and table not in _SHARED:
            yield from _format_rows(table, f"{prefix}{name}.")


def _format_choices(field: FieldInfo) -> str:
    if get_origin(field.annotation) is not Literal:
        return ""
    return " One of " + ", ".join(f"`{choice}`" for choice in get_args(field.annotation)) + "."


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return ""
    value = field.get_default(call_default_factory=True)
    return "none" if value in (None, "", (), {}) else f"`{json.dumps(value)}`"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(format_reference(), "utf-8")
