"""Render a private page. Its policy lets the kit's own script run, and lets nothing leave the page."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from turnahead.system.files import open_atomic

SCRIPT = "view.js"


@cache
def _create_environment() -> Environment:
    return Environment(
        loader=ChoiceLoader([PackageLoader("turnahead.reporting.viewer"), PackageLoader("turnahead.reporting")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def write_page(template: str, path: Path, **fields: Any) -> None:
    with open_atomic(path) as file:
        file.write(_create_environment().get_template(template).render(**fields).encode())


def write_script(directory: Path) -> None:
    with open_atomic(directory / SCRIPT) as file:
        file.write((files("turnahead.reporting.viewer") / "templates" / SCRIPT).read_bytes())
